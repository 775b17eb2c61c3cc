"""All that reads what an earlier release stored. Scripts get the constants here too.

Release 1225521 stored version 0 of the bus's messages, and ef94408 version 1. Version 0 stamped
every entry with the time, and its records have none of placement's fields: see `with_placement`.
"""

import json

from tokenwire.protocol import Frame

# Before version 2, a record named no kinds of webhook. A background job with route data was also
# announced as the second of these, if its id began with the first.
EARLIER_ANNOUNCED_PREFIX, EARLIER_ANNOUNCED_KIND = "resp_", "response"
# Version 0 queued tasks for a whole model, under this and its name. The sweep adopts their records.
EARLIER_MODEL_QUEUE = "model:"
UNTYPED = "event"  # the one field of a log's entry before version 2, which names it by its type


def untyped_frame(stored: str, token_start: str) -> Frame:
    """Every event was stored with its type first, except a token without its start."""
    if not stored.startswith("{"):
        return Frame.of("token", token_start + stored)
    return Frame.of(stored.split('"', 4)[3], stored)


def request_and_job(stored: str, version: int, job: str | None) -> tuple[str, str]:
    """Before version 2, a record named no job, and a count was a request with `count_only`."""
    if version >= 2 or '"count_only":true' not in stored:
        return stored, job or "generate"
    fields = json.loads(stored)
    job = "count" if fields.pop("count_only", False) else "generate"
    return json.dumps(fields), job
