"""Replies that are continued, moved and hurried, in this process."""

import json
import secrets
from dataclasses import replace

from tests.support.local import finish
from tokenwire.bus import keys
from tokenwire.bus.messages import Claim, Origin
from tokenwire.protocol import Frame
from tokenwire.request import Request
from tokenwire_workers.service.preparation import prepare_with_pinned_options


def claim_for(earlier=None, count=None, **options):
    """With `earlier`, as a gateway makes it: to go on from that reply's first `count` tokens."""
    claim = Claim(
        keys.address("", secrets.token_hex(4)), "fence", 0, Request(**options), None, [], 0
    )
    if not earlier:
        return claim
    request = Request(**options, continue_from={"id": "earlier"})
    return replace(
        claim, request=request, origin=Origin(earlier.tokens[:count], earlier.record["lineage"])
    )


def moved(claim, result, count):
    """The claim that a second worker gets, when the first has logged `count` tokens."""
    events = [Frame.of(each["type"], json.dumps(each)) for each in result.events[: count + 1]]
    return replace(
        claim,
        seq=len(events),
        events=events,
        prompt_ids=json.loads(result.record["prompt_ids"]),
        reply_format=result.record["reply_format"],
        pinned_options=json.loads(result.record["terms"]),
    )


def run_claims(model, *claims):
    return finish(model, *(prepare_with_pinned_options(model, claim) for claim in claims))


def deltas(result):
    """Its tokens, less what names the generation."""
    kept = ("token_id", "text", "reasoning", "logprob")
    return [
        {name: token.get(name) for name in kept}
        | {"calls": [call["function"] for call in token.get("tool_calls", ())]}
        for token in result.tokens
    ]
