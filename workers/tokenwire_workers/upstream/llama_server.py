"""llama-server's API.

It thinks in text, and so has two ways to lose a token that is no whole character: it withholds the
token until the character is complete, and it fails a call whose text is not valid UTF-8, as is one
that begins inside a character. Such tokens are read off its list of the likeliest ones instead.
So are the logprobs that it leaves out when it speculates.
"""

import zlib
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from tokenwire import limits
from tokenwire.errors import invalid
from tokenwire.request import Request
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.text.lineage import cannot_continue
from tokenwire_workers.text.vocabulary import Vocabulary
from tokenwire_workers.upstream.fragments import Fragments
from tokenwire_workers.upstream.http import ContextFull, EngineFailure, Http
from tokenwire_workers.upstream.server import Description, Output, UpstreamCall
from tokenwire_workers.upstream.slots import Slot, Slots

_FORCE = 1000  # a bias that no difference between logits outweighs, at a temperature of 1
_LOWEST_LOGPROB = -9999.0  # as vLLM and our own sampler give for an impossible token
# Builds word it in one way or the other.
_INVALID_TEXT = ("Failed to parse input", "does not match the expected Content-only format")
_CONTEXT_FULL = "Context size has been exceeded"
# The order that our own sampler has. Naming them also turns off the server's others.
_SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p"]


class LlamaServer:
    """Speaks to llama-server's own completion route, and restores the ids that it leaves out."""

    name = "llama-server"

    def __init__(self, http: Http, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._http = http
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._fragments = Fragments(vocabulary, vocab_size)
        self._slots = Slots()

    async def describe(self) -> Description:
        props = await self._http.json("/props")
        if props.get("role") == "router":
            raise EngineFailure("is a router for several models; start llama-server with --model")
        # It ends a reply one token before its context is full.
        context = props["default_generation_settings"]["n_ctx"] - 1
        self._slots.resize(props["total_slots"])
        return Description(props["model_alias"], context, props["total_slots"])

    async def detokenize(self, token_ids: list[int]) -> str:
        return str((await self._http.json("/detokenize", {"tokens": token_ids}))["content"])

    def check(self, request: Request) -> None:
        if request.echo and request.wants_logprobs:
            raise invalid("echo: llama-server gives no logprobs for a prompt", "echo")

    def check_inheritance(self, sampling: dict[str, Any], is_fork: bool) -> None:
        if sampling["temperature"] and sampling["top_k"] != 1 and not is_fork:
            raise cannot_continue(
                "llama-server can't take up a seed's draws in mid-reply; give another seed, or a "
                "temperature of 0"
            )

    def score_prompt(self, call: UpstreamCall) -> AsyncGenerator[Output]:
        raise AssertionError("`check` refuses what would need this")

    async def stream(self, call: UpstreamCall) -> AsyncGenerator[Output]:
        try:
            with self._slots.take(call) as (slot, placed):
                async with aclosing(self._stream(placed, slot)) as outputs:
                    async for output in outputs:
                        yield output
        except EngineFailure as failure:
            if _CONTEXT_FULL not in str(failure):
                raise
            raise ContextFull(
                "has run out of the context that its slots share, so replies now take turns; "
                "give llama-server --parallel and a larger --ctx-size, and restart this worker"
            ) from None

    async def _stream(self, call: UpstreamCall, slot: Slot) -> AsyncGenerator[Output]:
        context = list(call.token_ids)
        body = _body(call) | {"stream": True, "return_progress": True}
        try:
            async with aclosing(self._http.events("/completion", body)) as events:
                async for event in events:
                    if progress := event.get("prompt_progress"):
                        slot.holds(call, context[: progress["processed"]])
                        yield Output([], _cached(call, progress["cache"]))
                        continue
                    tokens = _tokens(event, call.top_logprobs)
                    seen = len(context) - len(call.token_ids) + len(event["tokens"])
                    withheld = event["tokens_predicted"] - seen
                    unscored = [] if tokens else event["tokens"]
                    if withheld or unscored:
                        spellings = [each + unscored for each in self._spellings(event, withheld)]
                        if len(spellings) != 1 or call.top_logprobs is not None:
                            break  # first, since the questions need its slot and its cache
                        tokens = [*map(SampledToken, spellings[0]), *tokens]
                    context += [token.token_id for token in tokens if token.token_id is not None]
                    slot.holds(call, context)
                    yield Output(tokens)
                    if event["stop"]:
                        return
                else:
                    raise EngineFailure("ended a stream before its last event")
        except EngineFailure as failure:
            if not any(words in str(failure) for words in _INVALID_TEXT):
                raise
            yield Output([await self._likeliest(call, context, lambda token: True)])
            return
        if spellings:
            yield Output([*await self._choose(call, context, spellings), *tokens])
        elif context == call.token_ids:
            # The call has ended inside a character, so that not even the bytes are known. Only a
            # first token is sure to be such: a later count may be a proposal's, so call again.
            yield Output([await self._likeliest(call, context, self._fragments.ids.__contains__)])

    def _spellings(self, event: dict[str, Any], withheld: int) -> list[list[int]]:
        """An event has the text of the tokens that were withheld before its own."""
        if not event["tokens"]:
            return []
        own = self._vocabulary.own_bytes(event["tokens"][0])
        before = event["content"].encode().removesuffix(own)
        # Older versions count all of a proposal's tokens at its first, and have withheld none.
        if not withheld or (withheld > 0 and not before):
            return [[]]
        return self._fragments.spellings(before, withheld)

    async def _choose(
        self, call: UpstreamCall, context: list[int], spellings: list[list[int]]
    ) -> list[SampledToken]:
        """The likeliest of some spellings of one text, with its logprobs."""
        chosen, context = [], list(context)
        while spellings[0]:
            firsts = {spelling[0] for spelling in spellings}
            chosen.append(token := await self._likeliest(call, context, firsts.__contains__))
            assert token.token_id is not None
            context.append(token.token_id)
            spellings = [rest for first, *rest in spellings if first == token.token_id]
        return chosen

    async def _likeliest(
        self, call: UpstreamCall, context: list[int], is_candidate: Callable[[int], bool]
    ) -> SampledToken:
        # The server is made to write a plain letter, and lists what it would rather have written.
        question = replace(
            call, token_ids=context, max_tokens=1, allowed=[self._vocabulary.neutral_id], banned=()
        )
        question = replace(question, reusable=None)  # the slot has this call's tokens by now
        # A bias can lift a token from anywhere in the list, which is of the model's own logprobs.
        lifted = {token for token, bias in call.logit_bias.items() if bias > 0}
        lifted = {token for token in lifted if is_candidate(token) and _permits(call, token)}
        for count in (limits.TOP_LOGPROBS, 1024, self._vocab_size):
            body = _body(question) | {"n_probs": count}
            ranked = await self._http.json("/completion", body, _ranked_first)
            candidates = [
                (logprob + call.logit_bias.get(token, 0), token, logprob)
                for token, logprob in ranked
                if is_candidate(token) and _permits(call, token)
            ]
            if candidates and lifted <= {token for token, _ in ranked}:
                _, token, logprob = max(candidates)
                if call.top_logprobs is None:
                    return SampledToken(token)
                return SampledToken(token, logprob, ranked[: call.top_logprobs])
        raise EngineFailure("wrote a token that it doesn't list")


def _cached(call: UpstreamCall, count: int) -> int:
    """Some versions fill even a named slot from the prompts that they have put aside in RAM."""
    return count if call.reusable is None else min(count, call.reusable)


def _permits(call: UpstreamCall, token: int) -> bool:
    return token in call.allowed if call.allowed else token not in call.banned


def _body(call: UpstreamCall) -> dict[str, Any]:
    sampling = dict(call.sampling)
    if call.allowed:
        # The penalty divides a logit with its bias, which would rule out every token seen before.
        sampling["repetition_penalty"] = 1
    biases = [
        *call.logit_bias.items(),
        *((token, _FORCE * max(1, sampling["temperature"])) for token in call.allowed),
        *((token, False) for token in call.banned),
    ]
    return {
        "repeat_penalty": sampling.pop("repetition_penalty"),
        **sampling,
        "repeat_last_n": len(call.token_ids) + call.max_tokens,
        "samplers": _SAMPLERS,
        "mirostat": 0,
        "dynatemp_range": 0,
        "prompt": call.token_ids,
        "n_predict": call.max_tokens,
        # Its draws start again with each call, so each needs a seed of its own. 32 bits of ones
        # would ask for a random one.
        "seed": zlib.crc32(f"{call.seed} {len(call.token_ids)} {call.refusals}".encode()) >> 1,
        "logit_bias": biases,
        "n_probs": 0 if call.top_logprobs is None else max(1, call.top_logprobs),
        # Its own option would ban the token. Ours lets it pass, by a further call.
        "ignore_eos": False,
        "id_slot": -1 if call.slot is None else call.slot,
        "cache_prompt": call.reusable != 0,
        "return_tokens": True,
        "response_fields": ["tokens", "tokens_predicted", "stop", "completion_probabilities"],
    }


def _tokens(event: dict[str, Any], top: int | None) -> list[SampledToken]:
    if top is None:
        return [SampledToken(token) for token in event["tokens"]]
    scores = event.get("completion_probabilities", [])
    return [SampledToken(each["id"], _logprob(each), _ranked(each)[:top]) for each in scores]


def _ranked_first(answer: dict[str, Any]) -> tuple[tuple[int, float], ...]:
    return _ranked(answer["completion_probabilities"][0])


def _ranked(score: dict[str, Any]) -> tuple[tuple[int, float], ...]:
    return tuple((each["id"], _logprob(each)) for each in score["top_logprobs"])


def _logprob(score: dict[str, Any]) -> float:
    return max(float(score["logprob"]), _LOWEST_LOGPROB)
