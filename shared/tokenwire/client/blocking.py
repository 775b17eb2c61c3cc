"""The blocking client: the asyncio one, run on a thread of its own."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from tokenwire.client.asynchronous import AsyncClient, AsyncStream
from tokenwire.client.link import ApiKey
from tokenwire.client.transcript import Draft, Reply, Token
from tokenwire.settings import DEFAULT_URL

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_starting = threading.Lock()


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One per process, since a thread doesn't survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tokenwire-client", daemon=True).start()
    return loop


def _run(coroutine: Coroutine[Any, Any, Result]) -> Result:
    with _starting:
        loop = _loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


def _blocking(
    method: Callable[Concatenate[Any, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate[Any, Arguments], Result]:
    """An asyncio method, with its signature and docstring, for an object that wraps its owner."""

    @wraps(method)
    def wait(self: Any, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return _run(method(self._wrapped, *arguments, **options))

    return wait


class Stream(Reply):
    """One generation, already accepted. `stop` may be called from any thread."""

    def __init__(self, stream: AsyncStream) -> None:
        self._wrapped = stream
        self._transcript = stream._transcript
        _run(stream.__aenter__())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        # The token is taken on this thread, so that Ctrl-C can't drop one on its way here.
        _run(self._wrapped._read_until(lambda: self._transcript.unread))
        if self._transcript.unread:
            return self._transcript.unread.popleft()
        raise self._transcript.error or StopIteration

    def updates(self) -> Iterator[Token | Draft]:
        """The tokens, and between them the drafts of a generation that asked for `drafts`."""
        while True:
            _run(self._wrapped._read_until(self._transcript.has_update))
            if (update := self._transcript.take_update()) is None:
                return
            yield update

    def continue_(self, *, after: int | None = None, **options: Any) -> "Stream":
        """A new generation that begins with this one's tokens, or those up to the `seq` `after`."""
        return Stream(self._wrapped.continue_(after=after, **options))

    stop = _blocking(AsyncStream.stop)
    end_thinking = _blocking(AsyncStream.end_thinking)
    close = _blocking(AsyncStream.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """Starts and attaches to generations, with blocking calls.

    `url` is one gateway, or several to try in turn. `api_key` may be a function for tokens.
    With a key, `subject` acts as that end user.
    """

    def __init__(
        self,
        url: str | Sequence[str] = DEFAULT_URL,
        *,
        api_key: ApiKey = None,
        reconnect_timeout: float = 60,
    ) -> None:
        self._wrapped = AsyncClient(url, api_key=api_key, reconnect_timeout=reconnect_timeout)

    def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        id: str | None = None,
        **options: Any,
    ) -> Stream:
        """Start a generation. `options` are those of the protocol's `generate`, and `images`."""
        return Stream(self._wrapped.generate(prompt, messages=messages, id=id, **options))

    def attach(self, id: str, *, subject: str | None = None) -> Stream:
        """Watch an existing generation from its first token."""
        return Stream(self._wrapped.attach(id, subject=subject))

    start = _blocking(AsyncClient.start)
    read = _blocking(AsyncClient.read)
    generations = _blocking(AsyncClient.generations)
    stop = _blocking(AsyncClient.stop)
    delete = _blocking(AsyncClient.delete)
    embed = _blocking(AsyncClient.embed)
    rerank = _blocking(AsyncClient.rerank)
    mint_token = _blocking(AsyncClient.mint_token)
    close = _blocking(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
