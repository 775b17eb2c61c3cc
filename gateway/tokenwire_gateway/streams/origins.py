"""What a request with `continue_from` takes over from the earlier reply."""

from collections.abc import Mapping, Sequence

from pydantic_core import to_json

from tokenwire.bus.log.entries import Entry
from tokenwire.bus.messages import Origin
from tokenwire.errors import TokenwireError, invalid
from tokenwire.request import ContinueFrom
from tokenwire_gateway.streams.events import parsed

# Of the earlier record, beside the usual ones.
FIELDS = ("seed", "lineage", "holder", "origin", "inherited")
_SCORES = ("token_id", "logprob", "bytes", "special", "top_logprobs")


async def inherit(
    place: ContinueFrom, record: Mapping[str, str], log: Sequence[Entry], wants_logprobs: bool
) -> dict[str, str]:
    """The fields for the new record. They hold a copy, so the earlier one may be deleted."""
    last = log[-1].seq
    if "seed" not in record:
        raise _refused(f"{place.id} was made before replies could be continued")
    if place.after is None and record.get("finish_reason") in ("eos_token", "stop_sequence"):
        raise _refused(f"{place.id} ended by itself; give `after` to go on from an earlier point")
    if place.after is not None and place.after > last:
        raise _refused(f"after is {place.after}, and the log of {place.id} ends at seq {last}")
    if place.after is None and "origin" in record and "lineage" not in record:
        return {name: record[name] for name in ("origin", "inherited")}  # it has not begun itself
    kept = log if place.after is None else log[: place.after + 1]
    names = _SCORES if wants_logprobs else _SCORES[:1]
    tokens = [
        {name: value for name, value in token.items() if name in names}
        async for token in parsed(e.event for e in kept if e.event.type == "token")
    ]
    fields = {"origin": to_json(Origin(tokens, record.get("lineage", ""))).decode()}
    if "holder" in record:  # that worker has the tokens in its cache, and placement will prefer it
        fields["holder"] = record["holder"]
    return fields | {"inherited": str(len(tokens))}


def _refused(reason: str) -> TokenwireError:
    return invalid(f"continue_from: {reason}", "continue_from")
