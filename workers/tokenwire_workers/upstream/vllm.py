"""vLLM's API."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from tokenwire.errors import TokenwireError, invalid
from tokenwire.request import Request
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.text.lineage import cannot_continue
from tokenwire_workers.upstream.http import EngineFailure, Http
from tokenwire_workers.upstream.server import MOST_LISTED_TOKENS, Description, Output, UpstreamCall

_SLOTS = 128  # it doesn't tell its --max-num-seqs, and no default of that is lower
_MOST_BIASES = MOST_LISTED_TOKENS - 24  # the rest is room for a repair's bans
_SCORES_AT_ONCE = 32  # of a prompt, which is what a step then takes of them
_BAN = -100  # the lowest bias that it takes
_SPECULATES = "not yet supported with speculative decoding"  # of a bias, and so of a ban
_REPLY_PENALTIES = ("presence_penalty", "frequency_penalty")  # which count one call's tokens


class Vllm:
    """Speaks to vLLM's completions route, with ids as the prompt and in the answer."""

    name = "vllm"

    def __init__(self, http: Http, model: str) -> None:
        self._http = http
        self._model = model
        # It tells neither, so both are learnt from its answers.
        self._counts_cache = self._speculates = False

    async def describe(self) -> Description:
        await self._http.json("/health")
        served = {card["id"]: card for card in (await self._http.json("/v1/models"))["data"]}
        if self._model not in served:
            raise EngineFailure(f"serves {', '.join(served)}, and not {self._model}")
        card = served[self._model]
        base = served.get(card.get("parent"), card)  # an adapter has its base model's context
        return Description(card.get("root") or self._model, base["max_model_len"], _SLOTS)

    async def detokenize(self, token_ids: list[int]) -> str:
        answer = await self._http.json("/detokenize", {"model": self._model, "tokens": token_ids})
        return str(answer["prompt"])

    def check(self, request: Request) -> None:
        if (count := len(request.logit_bias)) > _MOST_BIASES:
            message = f"logit_bias: may have at most {_MOST_BIASES} tokens with vLLM, got {count}"
            raise invalid(message, "logit_bias")

    def check_inheritance(self, sampling: dict[str, Any], is_fork: bool) -> None:
        for name in _REPLY_PENALTIES:
            if sampling[name]:
                raise cannot_continue(f"vLLM can't count the earlier tokens for {name}")

    async def stream(self, call: UpstreamCall) -> AsyncGenerator[Output]:
        if call.needs_early_count and self._counts_cache and call.max_tokens > 1:
            # The count comes only with a call's end. A later call's penalties would miss its token.
            is_penalised = any(call.sampling[name] for name in _REPLY_PENALTIES)
            async with aclosing(self._stream(replace(call, max_tokens=1))) as outputs:
                async for output in outputs:
                    yield output._replace(tokens=[]) if is_penalised else output
            if not is_penalised:
                return
        if call.banned and self._speculates:
            call = replace(call, banned=(), allowed=call.fitting)
        try:
            async with aclosing(self._stream(call)) as outputs:
                async for output in outputs:
                    yield output
        except TokenwireError as refusal:
            if not (call.banned and _SPECULATES in refusal.message):
                raise
            self._speculates = True  # the decoder calls again

    async def _stream(self, call: UpstreamCall) -> AsyncGenerator[Output]:
        body = self._body(call) | {"stream": True, "stream_options": {"include_usage": True}}
        last: list[SampledToken] = []  # kept for the usage, which comes after them
        async with aclosing(self._http.events("/v1/completions", body)) as events:
            async for event in events:
                if not event["choices"]:
                    details = event["usage"].get("prompt_tokens_details") or {}
                    self._counts_cache |= "cached_tokens" in details
                    yield Output(last, details.get("cached_tokens"))
                    return
                (choice,) = event["choices"]
                tokens = _tokens(choice, call.top_logprobs)
                if choice.get("finish_reason"):
                    last = tokens
                else:
                    yield Output(tokens)
        raise EngineFailure("ended a stream before its usage")

    async def score_prompt(self, call: UpstreamCall) -> AsyncGenerator[Output]:
        body = self._body(call) | {"max_tokens": 1, "prompt_logprobs": call.top_logprobs}
        scores = await self._http.json("/v1/completions", body, partial(_prompt_scores, call))
        for start in range(0, len(scores) or 1, _SCORES_AT_ONCE):
            piece = scores[start : start + _SCORES_AT_ONCE]
            yield Output([], prompt_scores=piece, scores_before=start)
            await asyncio.sleep(0)  # for the other calls

    def _body(self, call: UpstreamCall) -> dict[str, Any]:
        biases = call.logit_bias | dict.fromkeys(call.banned, _BAN)
        return call.sampling | {
            "model": self._model,
            "prompt": call.token_ids,
            "max_tokens": call.max_tokens,
            # Its noise depends on seed and position, so one seed serves all of a reply's calls.
            "seed": call.seed % 2**63,
            "logit_bias": {str(token): bias for token, bias in biases.items()} or None,
            "allowed_token_ids": sorted(call.allowed) or None,
            "logprobs": call.top_logprobs,
            "ignore_eos": call.ignore_eos,
            "cache_salt": call.tenant or None,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }


def _prompt_scores(call: UpstreamCall, answer: dict[str, Any]) -> list[SampledToken]:
    (choice,) = answer["choices"]
    scores = []
    for token, row in zip(call.token_ids[1:], choice["prompt_logprobs"][1:], strict=True):
        logprobs = {int(id): score["logprob"] for id, score in row.items()}
        scores.append(_scored(token, logprobs, call.top_logprobs or 0))
    return scores


def _tokens(choice: dict[str, Any], top: int | None) -> list[SampledToken]:
    ids: Iterable[int] = choice["token_ids"]
    if top is None:
        return [SampledToken(token) for token in ids]
    tokens = []
    for token, row in zip(ids, choice["logprobs"]["top_logprobs"], strict=True):
        logprobs = {int(name.removeprefix("token_id:")): value for name, value in row.items()}
        tokens.append(_scored(token, logprobs, top))
    return tokens


def _scored(token: int, logprobs: dict[int, float], top: int) -> SampledToken:
    """`logprobs` are those of the likeliest tokens, and of this one wherever it ranks."""
    ranked = sorted(logprobs.items(), key=lambda item: item[1], reverse=True)
    return SampledToken(token, logprobs[token], tuple(ranked[:top]))
