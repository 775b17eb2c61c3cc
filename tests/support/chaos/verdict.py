"""Holds what the clients got against the same requests run with no fault, and against Redis."""

import json
import re
import time
from collections import Counter

from tests.support import local
from tests.support.chaos.clients import BROKEN, RESUMING, WELL_BEHAVED
from tests.support.chaos.faults import FAILOVERS, SMALL_CONTEXT
from tests.support.cluster import wait_for
from tests.support.teams import using
from tests.support.wire import ids_of, seqs_of, text_of
from tokenwire.bus import keys
from tokenwire.bus.log.entries import entries_of

_BATCH = 64
_MADE = "completion_tokens"
_USAGE = ("prompt_tokens", "cached_tokens", _MADE)
# The faults that explain an error. No hog explains any, and nothing explains a 429.
_OUTAGES = {"restart redis", *FAILOVERS, "kill pub/sub", "freeze gateway", "cut off gateway"}
_CAUSES = {BROKEN: {"kill gateway"}, "unavailable": _OUTAGES}
_LOSSES = {"stream_lost", "not_found"}  # which are explained by what the replica had, not by time
_RECOVERY_SECONDS = 3  # after a fault is mended: a time-out of 2 s, and a new connection


class Verdict:
    """`errors` counts the streams that ended in an explicit one. `problems` should be empty."""

    def __init__(self, cluster, streams, spans):
        self._cluster, self._spans = cluster, spans
        self.problems, self.errors, self.tokens, self.cut_short = [], Counter(), 0, 0
        self._stored = set()  # the request ids that Redis holds
        logs = self._finished_logs()
        self._check_usage([log[-1]["usage"] for log in logs.values()])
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
                self._judge(stream, unbroken, logs.get(stream.id))

    def _require(self, subject, checks):
        self.problems += [f"{subject}: {problem}" for problem, holds in checks.items() if not holds]

    def _finished_logs(self):
        """Every well-behaved key's logs, once what its clients gave up on has been stopped."""
        client, http = self._cluster.redis.client, self._cluster.gateways[-1].http
        logs, owners = {}, {}
        for name in WELL_BEHAVED:
            records = client.scan_iter(keys.RECORD + keys.address(name, "*"), count=1000)
            owners |= dict.fromkeys(records, name)
        for key, owner in owners.items():
            address = key.removeprefix(keys.RECORD)
            id = keys.id_of(address)
            reason, request_id = client.hmget(key, "finish_reason", "request_id")
            self._stored.add(request_id)
            self._require(id, {"user_stopped, though nobody asked": reason != "user_stopped"})
            if not reason:
                http.post(f"/v1/generations/{id}/stop", headers=using(owner)).raise_for_status()
                wait_for(lambda key=key: client.hget(key, "finish_reason"))
            entries = entries_of(address, client.xrange(keys.LOG + address))
            logs[id] = [json.loads(entry.event) for entry in entries]
        return logs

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
        logs = "".join(worker.output for worker in self._cluster.workers)
        finishers = Counter(
            re.findall(r"((?:chaos|cmpl)-\w+) .*outcome=(?:max_len|stop_seq|eos)", logs)
        )
        self._require("the workers' logs", {"name no finished reply": finishers})
        for id in ids:
            self._require(id, {"written by two workers": finishers[id] <= 1})

    def _judge_setback(self, stream, setback):
        """An error needs a fault that was going on at the time, also if a retry got past it."""
        causes = () if "memory" in setback.message else _CAUSES.get(setback.code, ())
        is_explained = any(
            fault in causes
            and began <= setback.ended
            and setback.began <= ended + _RECOVERY_SECONDS
            for fault, began, ended in self._spans
        )
        problem = f"{setback.code} ({setback.message}), which no fault of that time explains"
        self._require(stream.name, {problem: is_explained})

    def _judge_error(self, stream):
        cause = _error_of(stream)
        excused = set()
        if stream.kind not in RESUMING:
            # No fault outlasts `outage_timeout`, so only a new call may find Redis unavailable.
            excused = {BROKEN} if stream.accepted else {BROKEN, "unavailable"}
        # Only a request that Redis lost is beyond saving: no worker makes a record.
        if stream.unreplicated and stream.name not in self._stored:
            excused |= _LOSSES
        self.errors[f"{cause} ({stream.kind})"] += 1
        self._require(stream.name, {f"{cause}, with no fault to excuse it": cause in excused})

    def _request_as_limited(self, stream):
        """The first worker's context is the reply's, wherever it goes on."""
        request = {name: value for name, value in stream.request.items() if name != "model"}
        room = SMALL_CONTEXT - len(stream.request["prompt"])
        record = self._cluster.record(stream.id, stream.key)
        is_small = record.get("context") == str(SMALL_CONTEXT)
        if stream.unreplicated and not record:  # it ended on the old primary
            is_small = (stream.completion or stream.done or {}).get("usage", {}).get(_MADE) == room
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


def _error_of(stream):
    return stream.error or (stream.done or {}).get("error", {}).get("code")
