"""Gives a worker the right to run a job, with all that it needs to do so."""

import json
import logging
import threading
from functools import partial
from typing import Any

from pydantic import ValidationError

from tokenwire.bus import formats, keys
from tokenwire.bus.lifecycle import images, requests
from tokenwire.bus.log.writer import LogWriter
from tokenwire.bus.messages import VERSION, Claim, Origin, Update
from tokenwire.bus.server.clients import BlockingClient
from tokenwire.logs import about

_FIELDS = (
    *("version", "job", "prompt_ids", "terms", "reply_format", "strikes", "origin"),
    *("request_id", "traceparent", "attempts", "waited"),
)

log = logging.getLogger(__name__)


def take(
    client: BlockingClient,
    address: str,
    fence: str,
    worker: str,
    weights: str,
    fields: tuple[str, ...],
) -> list[Any] | None:
    """claim.lua's answer, with the request however large it is."""
    place = {"address": address, "fence": fence}
    answer: list[Any] | None = client.run(
        "lifecycle/claim", **place, worker=worker, weights=weights, fields=fields
    )
    if answer and answer[1] is None:
        with client.large_answers:
            answer[1:2] = client.run(
                "lifecycle/record", address=address, fields=["request"], large=1
            )
    return answer


def claim(
    client: BlockingClient, writer: LogWriter, address: str, fence: str, worker: str, weights: str
) -> Claim | None:
    """`worker` is the id that the task was placed on. None if the job is not its to run."""
    if (answer := take(client, address, fence, worker, weights, _FIELDS)) is None:
        return None
    seq, own, shared, largest_context, ends_thinking, values = answer
    record = dict(zip(_FIELDS, values, strict=True))
    end_thinking = threading.Event()
    if ends_thinking:
        end_thinking.set()
    if (events := writer.open(address, fence, seq, end_thinking)) is None:
        return None
    version = int(record["version"] or 0)
    own, job = formats.request_and_job(own or "", version, record["job"])
    try:
        request = requests.read(own, shared)
    except ValidationError as error:
        update = Update(address=address, fence=fence, after=seq, events=[], tokens=0, record=[])
        writer.append([_declined(update, version, error)])
        return None
    return Claim(
        address=address,
        fence=fence,
        seq=seq,
        request=request,
        prompt_ids=json.loads(record["prompt_ids"] or "null"),
        events=events,
        strikes=int(record["strikes"] or 0),
        reply_format=record["reply_format"] or "",
        request_id=record["request_id"],
        traceparent=record["traceparent"],
        pinned_options=json.loads(record["terms"] or "{}"),
        attempt=int(record["attempts"]),
        waited_ms=int(record["waited"]),
        largest_context=largest_context,
        job=job,
        origin=Origin(**json.loads(record["origin"])) if record["origin"] else None,
        end_thinking=end_thinking,
        read_image=partial(images.download, client, address),
    )


def _declined(update: Update, version: int, error: ValidationError) -> Update:
    """Leaves a request that we can't read to a newer worker, or fails it if we are that one."""
    first = error.errors()[0]
    reason = f"{'.'.join(map(str, first['loc'])) or 'request'}: {first['msg']}"
    log.warning("can't be read: %s", reason, extra=about(keys.id_of(update["address"])))
    if version > VERSION:
        update["record"], update["release"] = ["min_version", version], True
    else:
        failure = {"code": "engine_error", "message": f"the worker can't read {reason}"}
        update["finish"], update["error"] = "error", json.dumps(failure)
    return update
