"""What a reply's first worker pins, so that any later one goes on with the same tokens."""

import json
from dataclasses import replace

from tokenwire.bus.messages import Claim
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.engine.generation import Generation


def prepare_with_pinned_options(model: ServedModel, claim: Claim) -> Generation:
    """Pins the options that the request left to the worker: its limit, and its sampling."""
    own = model.metadata.sampling_defaults
    unlike = {name: value for name, value in claim.pinned_options.items() if value != own.get(name)}
    generation = model.prepare(replace(claim, request=claim.request.model_copy(update=unlike)))
    if not claim.pinned_options and not generation.finished:
        pinned = {name: own[name] for name in own if getattr(claim.request, name) is None}
        generation.outbox.record(
            terms=json.dumps(pinned | {"max_tokens": generation.max_tokens - generation.inherited}),
            context=len(generation.prompt_ids) + generation.max_tokens,
            config=model.metadata.config_digest,
        )
    return generation
