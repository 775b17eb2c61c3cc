"""Holds what the clients got against the same requests run with no fault, and against Redis."""

import json
import re
import time
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.support import local
from tests.support.chaos.clients import BROKEN, RESUMING, WELL_BEHAVED
from tests.support.chaos.faults import CELL_FAULTS, FAILOVERS, SMALL_CONTEXT, Cell
from tests.support.cluster import wait_for
from tests.support.teams import using
from tests.support.wire import ids_of, seqs_of, text_of
from tokenwire.bus import keys
from tokenwire.bus.log.entries import entries_of

_BATCH = 64
_MADE = "completion_tokens"
_USAGE = ("prompt_tokens", "cached_tokens", _MADE)
# The faults that explain an error. No hog explains any, and nothing explains a 429.
_CAUSES = {BROKEN: {"kill gateway"}, "unavailable": {"freeze gateway"}}
# These explain `unavailable` too, but each only for the streams of its own cell.
_CELL_OUTAGES = ({"restart redis", *FAILOVERS, "kill pub/sub", "cut off gateway"}, {*CELL_FAULTS})
_OUTAGES = _CAUSES["unavailable"].union(*_CELL_OUTAGES)
_LOSSES = {"stream_lost", "not_found"}  # which are explained by what the replica had, not by time
_RECOVERY_SECONDS = 3  # after a fault is mended: a time-out of 2 s, and a new connection
_DETOUR_SECONDS = 3  # after which new calls must go round a cell that is away


class Copy(NamedTuple):
    """A generation, as one cell holds it."""

    id: str
    cell: Cell
    record: dict
    log: list

    @property
    def created(self):
        return int(self.record["created"]) / 1000


class Verdict:
    """`errors` counts the streams that ended in an explicit one. `problems` should be empty."""

    def __init__(self, cluster, streams, spans):
        self._cluster, self._spans = cluster, spans
        self.problems, self.errors, self.tokens, self.cut_short = [], Counter(), 0, 0
        self.doubled = 0  # requests that are in both cells
        self._copies = defaultdict(list)  # by request id
        copies = [copy for cell in cluster.cells for copy in self._finished_copies(cell)]
        self.in_each_cell = [sum(copy.cell is cell for copy in copies) for cell in cluster.cells]
        for copy in copies:
            self._copies[copy.record["request_id"]].append(copy)
        for name, own in self._copies.items():
            self._check_copies(name, own)
        self._check_usage([copy.log[-1]["usage"] for copy in copies])
        self._check_writers({stream.id for stream in streams if not stream.exposed})
        for stream in streams:
            for setback in stream.setbacks:
                if setback.code not in _LOSSES:
                    self._judge_setback(stream, setback)
            if _error_of(stream):
                self._judge_error(stream)
        model = local.load(cluster.model, threads=1, max_batch=_BATCH)
        answered = [stream for stream in streams if stream.frames or stream.completion]
        for start in range(0, len(answered), _BATCH):
            some = answered[start : start + _BATCH]
            results = local.run(model, *map(self._request_as_limited, some))
            for stream, unbroken in zip(some, results, strict=True):
                copy = self._copy_read_by(stream)
                self._judge(stream, unbroken, copy and copy.log)

    def _require(self, subject, checks):
        self.problems += [f"{subject}: {problem}" for problem, holds in checks.items() if not holds]

    def _finished_copies(self, cell):
        """The well-behaved keys' replies, once what their clients gave up on has been stopped."""
        client, http = cell.redis.client, self._cluster.gateways[-1].http
        owners = {}
        for name in WELL_BEHAVED:
            records = client.scan_iter(keys.RECORD + keys.address(name, "*"), count=1000)
            owners |= dict.fromkeys(records, name)
        for key, owner in owners.items():
            address = key.removeprefix(keys.RECORD)
            id, record = keys.id_of(address), client.hgetall(key)
            if not record.get("finish_reason"):
                http.post(f"/v1/generations/{id}/stop", headers=using(owner)).raise_for_status()
                wait_for(lambda key=key: client.hget(key, "finish_reason"))
            entries = entries_of(address, client.xrange(keys.LOG + address))
            yield Copy(id, cell, record, [json.loads(entry.event) for entry in entries])

    def _check_copies(self, name, copies):
        """Only a retry while a cell was away may make a second."""
        reasons = [copy.record.get("finish_reason") for copy in copies]
        self._require(name, {"user_stopped, though nobody asked": "user_stopped" not in reasons})
        if len(copies) > 1:
            self.doubled += 1
            made = max(copy.created for copy in copies)
            is_excused = self._faults_between(made, made).keys() & _OUTAGES
            self._require(name, {"in two cells, though both could be reached": is_excused})

    def _faults_between(self, start, end):
        """Those that were going on, each with when it began."""
        spans = self._spans
        return {
            f: began
            for f, began, ended in spans
            if began <= end and start <= ended + _RECOVERY_SECONDS
        }

    def _check_usage(self, usages):
        yesterday = self._cluster.redis.client.time()[0] - 24 * 3600
        query = {"from": time.strftime("%Y-%m-%d", time.gmtime(yesterday))}
        get = self._cluster.gateways[-1].http.get
        pages = (get("/v1/usage", params=query, headers=using(name)) for name in WELL_BEHAVED)
        rows = [row for page in pages for row in page.json()["data"]]
        billed = {name: sum(row[name] for row in rows) for name in ("requests", *_USAGE)}
        self.usage = {"requests": len(usages)} | {n: sum(u[n] for u in usages) for n in _USAGE}
        self._require("/v1/usage", {f"{billed} is not {self.usage}": billed == self.usage})

    def _check_writers(self, ids):
        # Two writers of one reply write the same tokens, so only their own logs give them away.
        finished = r"((?:chaos|cmpl)-\w+) .*outcome=(?:max_len|stop_seq|eos)"
        workers = self._cluster.workers.items()
        finishers = Counter(
            (id, cell) for w, cell in workers for id in re.findall(finished, w.output)
        )
        self._require("the workers' logs", {"name no finished reply": finishers})
        for (id, _), count in finishers.items():
            self._require(id, {"written by two workers": count == 1 or id not in ids})

    def _judge_setback(self, stream, setback):
        """An error needs a fault that was going on at the time, also if a retry got past it."""
        faults = self._faults_between(setback.began, setback.ended)
        is_explained = faults.keys() & _CAUSES.get(setback.code, ())
        if setback.code == "unavailable":
            is_explained = is_explained or self._had_its_cell_away(stream, setback, faults)
        is_explained = is_explained and "memory" not in setback.message
        problem = f"{setback.code} ({setback.message}), which no fault of that time explains"
        self._require(stream.name, {problem: is_explained})

    def _had_its_cell_away(self, stream, setback, faults):
        cells = zip(self._cluster.cells, _CELL_OUTAGES, strict=True)
        outages = {cell: [faults[f] for f in own & faults.keys()] for cell, own in cells}
        away_since = {cell: max(times) for cell, times in outages.items() if times}
        if homes := {c.cell for c in self._copies[stream.name] if c.created <= setback.ended}:
            return bool(homes & away_since.keys())
        # No cell had it. A gateway can't tell that of an id that was lost, until all cells answer.
        if away_since and (stream.unreplicated or len(away_since) == len(outages)):
            return True
        return any(setback.began <= since + _DETOUR_SECONDS for since in away_since.values())

    def _copy_read_by(self, stream):
        """Of two, the one that ended as its client saw."""
        made = _usage_of(stream).get(_MADE)

        def likeness(copy):
            return copy.log == stream.frames, copy.log[-1]["usage"][_MADE] == made

        return max(self._copies[stream.name], key=likeness, default=None)

    def _judge_error(self, stream):
        cause = _error_of(stream)
        excused = set()
        if stream.kind not in RESUMING:
            # No fault outlasts `outage_timeout`, so only a new call may find Redis unavailable.
            excused = {BROKEN} if stream.accepted else {BROKEN, "unavailable"}
        # Only a request that Redis lost is beyond saving: no worker makes a record.
        if stream.unreplicated and not self._has_kept(stream):
            excused |= _LOSSES
        self.errors[f"{cause} ({stream.kind})"] += 1
        self._require(stream.name, {f"{cause}, with no fault to excuse it": cause in excused})

    def _has_kept(self, stream):
        """A first try in the second cell doesn't count, if its retry had to go round that cell."""
        copies = self._copies[stream.name]
        for last in stream.setbacks[-1:]:
            if self._faults_between(last.began, last.ended).keys() & CELL_FAULTS:
                second = self._cluster.second
                copies = [c for c in copies if c.cell is not second or c.created > last.began]
        return bool(copies)

    def _request_as_limited(self, stream):
        """The first worker's context is the reply's, wherever it goes on."""
        request = {name: value for name, value in stream.request.items() if name != "model"}
        room = SMALL_CONTEXT - len(stream.request["prompt"])
        copy = self._copy_read_by(stream)
        is_small = copy and copy.record.get("context") == str(SMALL_CONTEXT)
        if stream.unreplicated and not copy:  # it ended on the old primary
            is_small = _usage_of(stream).get(_MADE) == room
        if is_small and room < stream.request["max_tokens"]:
            self.cut_short += 1
            return request | {"max_tokens": room}
        return request

    def _judge(self, stream, unbroken, log):
        frames = stream.frames
        checks = {"seq has a gap, a repeat or a swap": seqs_of(frames) == list(range(len(frames)))}
        if _error_of(stream):
            ids = ids_of(frames)
            self._require(stream.id, checks | {"other tokens": ids == unbroken.ids[: len(ids)]})
            return
        if completion := stream.completion:
            text, usage = completion["text"], completion["usage"]
            reason = "length" if unbroken.finish == "max_length" else "stop"
            checks["another finish"] = completion["finish_reasons"] == [reason]
        else:
            text, usage = text_of(frames), frames[-1].get("usage", {})
            checks |= {
                "the log holds something else": _is_log_of(stream, log),
                "not exactly one done": [frame["type"] for frame in frames].count("done") == 1,
                "another finish": frames[-1].get("finish_reason") == unbroken.finish,
                "other tokens": ids_of(frames) == unbroken.ids,
            }
        counts = (usage.get("prompt_tokens"), usage.get(_MADE))
        checks["other usage"] = counts == (len(stream.request["prompt"]), len(unbroken.ids))
        checks["other text"] = text == unbroken.text
        self.tokens += len(unbroken.ids)
        self._require(f"{stream.id} ({stream.kind})", checks)


def _is_log_of(stream, log):
    if log is None:
        return stream.unreplicated
    # A `done` that was lost and written again has other timings.
    end = -1 if stream.exposed else None
    return log[:end] == stream.frames[:end]


def _usage_of(stream):
    return (stream.completion or stream.done or {}).get("usage", {})


def _error_of(stream):
    return stream.error or (stream.done or {}).get("error", {}).get("code")
