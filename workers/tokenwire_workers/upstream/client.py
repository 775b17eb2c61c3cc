"""The thread on which a worker talks to its upstream engine, and watches that engine's health."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import aclosing
from typing import Any, TypeVar

import uvloop

from tokenwire.errors import SetupError, TokenwireError
from tokenwire.settings import WorkerSettings
from tokenwire_workers.loading.metadata import ModelMetadata
from tokenwire_workers.text.prompting.template import ChatTemplate
from tokenwire_workers.text.vocabulary import Vocabulary
from tokenwire_workers.upstream.discovery import (
    compare_tokenizers,
    identify,
    named_tokens,
    sample_of,
)
from tokenwire_workers.upstream.http import EngineFailure, Http
from tokenwire_workers.upstream.server import Description, Output, UpstreamCall

Result = TypeVar("Result")
# What a call gives: outputs, and then None, a refusal of its request, or the engine's failure.
News = Output | TokenwireError | EngineFailure | None

_CHECK_INTERVAL = 1.0
_ANSWER_SECONDS = 10.0  # for a question that needs no decoding
_GREEDY = {"temperature": 0, "repetition_penalty": 1}

log = logging.getLogger(__name__)


class UpstreamClient:
    """Runs calls to one server, and knows whether that server can decode."""

    def __init__(self, settings: WorkerSettings, metadata: ModelMetadata) -> None:
        """Raises a `SetupError` unless the server is ready, and serves `metadata`'s tokens."""
        assert settings.upstream
        self.available = True
        self._url = settings.upstream
        self._hang_timeout = settings.hang_timeout
        self._open_calls = 0
        self._last_heard = 0.0
        self._failure = ""  # the one that was logged last
        self._checking = asyncio.Lock()
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="upstream", daemon=True).start()
        self.vocabulary = vocabulary = Vocabulary(metadata.tokenizer, metadata.eos_ids)
        self._vocab_size = size = metadata.vocab_size
        template = ChatTemplate(metadata.tokenizer, settings.chat_template).source
        self._sample = sample_of(vocabulary, metadata, template)
        self._trial = UpstreamCall(
            token_ids=[vocabulary.neutral_id], max_tokens=1, sampling=_GREEDY, seed=0
        )
        http = Http(self._url, settings.upstream_api_key)
        try:
            self.server = self._wait(identify(http, settings.upstream_model, vocabulary, size))
            self.description: Description = self._wait(self._describe())
            self._run(self._examine()).result()
        except EngineFailure as failure:
            raise SetupError(f"--upstream: the server at {self._url} {failure}") from None
        try:
            self._wait(compare_tokenizers(self.server, named_tokens(vocabulary, metadata)))
        except EngineFailure as failure:
            # No refusal: a good conversion may lack a token that no chat has, as that of an image.
            log.warning("chats are not affected, but the server at %s %s", self._url, failure)
        self._watcher = self._run(self._watch())

    def start(self, outputs: AsyncGenerator[Output], tell: Callable[[News], None]) -> Future[None]:
        """Follow a call. Cancelling the future aborts it on the server."""
        return self._run(self._follow(outputs, tell))

    def _run(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _wait(self, question: Coroutine[Any, Any, Result]) -> Result:
        return self._run(self._ask(question)).result()

    async def _follow(self, outputs: AsyncGenerator[Output], tell: Callable[[News], None]) -> None:
        if not self._open_calls:
            self._last_heard = time.monotonic()
        self._open_calls += 1
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    self._last_heard = time.monotonic()
                    _check_output(output, self._vocab_size)
                    tell(output)
            tell(None)
        except TokenwireError as refusal:
            tell(refusal)
        except Exception as error:
            # Whose fault it was is settled first. A dying server may look well for a moment.
            await self._check()
            if self.available:
                await asyncio.sleep(_CHECK_INTERVAL)
                await self._check()
            tell(_as_failure(error))
        finally:
            self._open_calls -= 1

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_INTERVAL)
            await self._check()

    async def _check(self) -> None:
        async with self._checking:
            try:
                await (self._take_pulse() if self.available else self._examine())
            except Exception as error:  # or nothing would watch the server any more
                failure = _as_failure(error)
                if self.available or str(failure) != self._failure:
                    log.error("not serving: the server at %s %s", self._url, failure)
                self.available, self._failure = False, str(failure)
            else:
                if not self.available:
                    log.info("serving again: the server at %s has returned", self._url)
                self.available = True

    async def _take_pulse(self) -> None:
        await self._compare_description()
        if self._open_calls and time.monotonic() - self._last_heard > self._hang_timeout:
            raise EngineFailure(f"has sent nothing for {self._hang_timeout:g} s (hang_timeout)")

    async def _examine(self) -> None:
        """All that must hold before a server is trusted, at first and whenever it returns."""
        await self._compare_description()
        await self._ask(compare_tokenizers(self.server, self._sample))
        await self._ask(self._decode_a_token(), self._hang_timeout)

    async def _compare_description(self) -> None:
        now, then = await self._ask(self._describe()), self.description
        if now.model != then.model or now.context < then.context:
            raise EngineFailure(
                f"has changed from {then.model} with a context of {then.context} to {now.model} "
                f"with {now.context}; restart this worker to serve that"
            )

    async def _describe(self) -> Description:
        described = await self.server.describe()
        if not all(type(count) is int and count > 0 for count in described[1:]):
            raise EngineFailure("tells no context, or no number of slots")
        return described

    async def _decode_a_token(self) -> None:
        async for _ in self.server.stream(self._trial):
            pass

    async def _ask(
        self, question: Coroutine[Any, Any, Result], seconds: float = _ANSWER_SECONDS
    ) -> Result:
        seconds = min(seconds, self._hang_timeout)
        try:
            return await asyncio.wait_for(question, seconds)
        except TimeoutError:
            raise EngineFailure(f"doesn't answer within {seconds:g} s") from None
        except Exception as error:
            raise _as_failure(error) from None


def _check_output(output: Output, vocab_size: int) -> None:
    """On the engine's thread, what can't be used would make suspects of the whole batch."""
    for sampled in (*output.tokens, *(output.prompt_scores or ())):
        for token, logprob in ((sampled.token_id, sampled.logprob), *sampled.top):
            if type(token) is not int or not 0 <= token < vocab_size:
                raise EngineFailure("gave a token that its model doesn't have")
            if logprob is not None and not math.isfinite(logprob):
                raise EngineFailure("gave a logprob that is not finite")
    cached = output.cached_tokens
    if cached is not None and (type(cached) is not int or cached < 0):
        raise EngineFailure("gave a count of cached tokens that is no count")


def _as_failure(error: Exception) -> EngineFailure:
    if isinstance(error, EngineFailure):
        return error
    return EngineFailure(f"gave an answer that can't be used ({type(error).__name__}: {error})")
