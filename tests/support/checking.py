"""Replies that a test writes, which are then checked against their schemas."""

import json
from concurrent.futures import wait

from tests.support.continuing import claim_for
from tests.support.families import CONTEXT, summary
from tests.support.http import ask
from tests.support.local import Result
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.engine.generation import Generation


def begin(pipeline, claim, eos_ids):
    prompt_ids, text, constraint = pipeline.prepare(claim)
    return Generation(claim, prompt_ids, text, eos_ids, CONTEXT, constraint)


def chat(family, **fields):
    claim = claim_for(**{"messages": ask("Hi"), "reasoning_effort": "medium"} | fields)
    return begin(family.pipeline, claim, family.eos_ids)


def settled(generation):
    """All that it publishes once its checks are done."""
    result = Result()
    result.take(generation.take_update())
    while generation.is_withheld:
        wait([check.verdict for check in generation.checks.pending])
        result.take(generation.take_update())
    return result


def write(generation, ids, is_steered=True):
    for token in ids:
        if not generation.finished:
            assert not is_steered or generation.fits(token)
            generation.add(SampledToken(token))
    return settled(generation)


def said(family, turn, is_steered=True, **fields):
    return write(chat(family, **fields), family.encode(turn), is_steered)


def parts(result):
    return summary([*result.tokens, json.loads("{" + result.record["tail"] + "}")])
