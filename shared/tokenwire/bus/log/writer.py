"""Appends to the logs of a worker's claims, and writes again what a failover has lost."""

import logging
import threading
import time
from collections import Counter
from typing import Any

from tokenwire.bus import keys
from tokenwire.bus.log.entries import Entry, entries_of, wire_form
from tokenwire.bus.log.journal import Journal
from tokenwire.bus.messages import Update
from tokenwire.bus.server.clients import BlockingClient
from tokenwire.bus.server.failures import Outage
from tokenwire.logs import about
from tokenwire.protocol import Frame

# A claim that has ended has no next append to notice a loss, so its log is looked at for a while.
_REVIEW_INTERVAL = 1.0
_REVIEW_SECONDS = 30
_FORGOTTEN_SECONDS = 3600  # a claim this silent was dropped without a last update
_INHERITED_FIELDS = (
    *("prompt_ids", "prompt_tokens", "cached_tokens", "tail"),
    *("weights", "config", "context", "terms", "reply_format", "lineage"),
)
_PAGE = 256  # a whole log can be large enough to fill Redis's buffers
_NO_ENTRY = (False, False, False, False)

_Item = tuple[Update, Journal, list[Entry]]  # an update, with the entries that it adds

log = logging.getLogger(__name__)


class LogWriter:
    """Turns updates into stamped entries, and keeps each claim's journal. Calls block."""

    def __init__(self, client: BlockingClient) -> None:
        self._client = client
        self._journals: dict[tuple[str, str], Journal] = {}  # by address and fence
        self._closed = threading.Event()
        threading.Thread(target=self._review_forever, name="review", daemon=True).start()

    def open(
        self, address: str, fence: str, seq: int, end_thinking: threading.Event
    ) -> list[Frame] | None:
        """A new claim's events after `accepted`. None if some are gone, which ends it."""
        with self._client.redis.pipeline(transaction=False) as calls:
            calls.xrange(keys.LOG + address, 0, seq, _PAGE)
            calls.hmget(keys.RECORD + address, _INHERITED_FIELDS)
            stored, values = calls.execute()
        entries = entries_of(address, stored)
        while len(stored) == _PAGE:
            page: Any = self._client.redis.xrange(
                keys.LOG + address, entries[-1].seq + 1, seq, _PAGE
            )
            entries += entries_of(address, stored := page)
        if len(entries) != seq + 1:
            self._client.run("log/restore", address=address, fence=fence)
            return None
        record = {name: v for name, v in zip(_INHERITED_FIELDS, values, strict=True) if v}
        self._journals[address, fence] = Journal(entries, record, end_thinking)
        return [entry.event for entry in entries[1:]]

    def append(self, updates: list[Update]) -> list[str]:
        """One outcome each: running, paused, queued, lost, or the finish reason."""
        now = time.monotonic()
        journals = [self._journals.get((each["address"], each["fence"])) for each in updates]
        batch = [
            (update, journal, journal.stamp(update))
            for update, journal in zip(updates, journals, strict=True)
            if journal
        ]
        outcomes = self._write(batch, now)
        while short := {i: said for i, said in enumerate(outcomes) if said.startswith("short")}:
            again = self._restore_and_write([batch[i] for i in short], [*short.values()], now)
            for index, outcome in zip(short, again, strict=True):
                outcomes[index] = outcome
        for (update, journal, entries), outcome in zip(batch, outcomes, strict=True):
            journal.acknowledge(update, entries, outcome, now)
        answers = iter(outcomes)
        return [next(answers) if journal else "lost" for journal in journals]

    def close(self) -> None:
        self._closed.set()

    def _write(self, batch: list[_Item], now: float) -> list[str]:
        """Plain tokens and polls go as rows of the short path, and all else as JSON."""
        rows: list[str | int] = []
        tails: dict[str, str | int] = {}
        long: list[dict[str, Any]] = []
        order: tuple[list[int], list[int]] = ([], [])
        gaps: Counter[int] = Counter()
        for index, (update, journal, entries) in enumerate(batch):
            is_first = journal.last_token_at is None
            if journal.last_token_at is not None and update["tokens"]:
                gaps[round((now - journal.last_token_at) * 1000)] += 1
            if update["tokens"] > 1:
                gaps[0] += update["tokens"] - 1
            grown = journal.has_grown(update)
            if _is_plain(update, entries) and not (grown or (is_first and entries)):
                id, _, message, start = wire_form(entries[0]) if entries else _NO_ENTRY
                rows += (
                    update["address"],
                    update["fence"],
                    update["after"] + 1,
                    id,
                    message,
                    start,
                )
                if update["record"]:
                    tails[update["address"]] = update["record"][1]
                order[1].append(index)
            else:
                events = list(map(wire_form, entries))
                long.append({**update, "events": events, "first": is_first, "grown": grown})
                order[0].append(index)
        outcomes, indices = ["running"] * len(batch), order[0] + order[1]
        answers = self._client.run(
            "log/append", rows=rows, tails=tails, updates=long, gaps=[*gaps.items()]
        )
        for position, outcome in answers:
            index = indices[position - 1]
            if outcome == "end thinking":
                batch[index][1].end_thinking.set()
                continue
            if outcome.startswith("failed"):
                cause = self._client.script("log/append").locate(outcome)
                log.error(
                    "the append %s", cause, extra=about(keys.id_of(batch[index][0]["address"]))
                )
            outcomes[index] = "lost" if outcome.startswith("failed") else outcome
        return outcomes

    def _restore_and_write(self, batch: list[_Item], answers: list[str], now: float) -> list[str]:
        """For logs that were found short. After a failover that is all, so they go together."""
        restores = []
        for (update, journal, _), answer in zip(batch, answers, strict=True):
            address, fence, last_id = update["address"], update["fence"], answer.partition(" ")[2]
            lost = _lost_part(address, journal, last_id) if journal.after(last_id) else {}
            restores.append({"address": address, "fence": fence, **lost})
        outcomes = self._client.run_each("log/restore", restores)
        running = [index for index, outcome in enumerate(outcomes) if outcome == "running"]
        written = self._write([batch[index] for index in running], now)
        for index, outcome in zip(running, written, strict=True):
            outcomes[index] = outcome
        return outcomes

    def _review_forever(self) -> None:
        outage = Outage("reviewing logs")
        while not self._closed.wait(_REVIEW_INTERVAL):
            with outage:
                self._review()

    def _review(self) -> None:
        now, journals = time.monotonic(), self._journals.copy()
        ended = [(claim, journal) for claim, journal in journals.items() if journal.ended]
        lengths = [(address, journal.length) for (address, _), journal in ended]
        restores = []
        for position, last_id in self._client.run("log/review", lengths=lengths) if ended else ():
            (address, fence), journal = ended[position - 1]
            if journal.after(last_id) is not None:
                lost = _lost_part(address, journal, last_id)
                restores.append({"address": address, "fence": fence, **lost})
        self._client.run_each("log/restore", restores)
        for claim, journal in journals.items():
            patience = _REVIEW_SECONDS if journal.ended else _FORGOTTEN_SECONDS
            if now - journal.written_at > patience:
                del self._journals[claim]


def _lost_part(address: str, journal: Journal, last_id: str) -> dict[str, Any]:
    """restore.lua's arguments for all that followed an entry."""
    missing = journal.after(last_id) or []
    log.warning("Redis has lost %d events", len(missing), extra=about(keys.id_of(address)))
    ending = {"finish": journal.finish, "error": journal.error, "release": journal.ended}
    return {
        "onto": last_id,
        "events": list(map(wire_form, missing)),
        "record": [part for field in journal.record.items() for part in field],
        **{name: value for name, value in ending.items() if value},
    }


def _is_plain(update: Update, entries: list[Entry]) -> bool:
    """It has one token or none, perhaps a change of the text held back, and nothing else."""
    return (
        len(entries) == len(update["events"]) == update["tokens"] <= 1
        and update["record"][::2] in ([], ["tail"])
        and not ("finish" in update or "draft" in update or update.get("release"))
    )
