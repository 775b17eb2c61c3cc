"""The blocking client: the asyncio one, run on a thread of its own."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Self, TypeVar

from tokenwire.client.asynchronous import AsyncClient, AsyncStream
from tokenwire.client.link import ApiKey
from tokenwire.client.transcript import Draft, Reply, Token
from tokenwire.settings import DEFAULT_URL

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


class Stream(Reply):
    """One generation, already accepted. `stop` may be called from any thread."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = stream
        self._transcript = stream._transcript
        _run(stream.__aenter__())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        # The token is taken on this thread, so that Ctrl-C can't drop one on its way here.
        _run(self._stream._read_until(lambda: self._transcript.unread))
        if self._transcript.unread:
            return self._transcript.unread.popleft()
        raise self._transcript.error or StopIteration

    def updates(self) -> Iterator[Token | Draft]:
        """The tokens, and between them the drafts of a generation that asked for `drafts`."""
        while True:
            _run(self._stream._read_until(self._transcript.has_update))
            if (update := self._transcript.take_update()) is None:
                return
            yield update

    def stop(self) -> None:
        """Stop the generation for good and wait for its end. Unread tokens can still be read."""
        _run(self._stream.stop())

    def end_thinking(self) -> None:
        """Have the model end its thinking, and answer. A reply that isn't thinking is unchanged."""
        _run(self._stream.end_thinking())

    def continue_(self, *, after: int | None = None, **options: Any) -> "Stream":
        """A new generation that begins with this one's tokens, or those up to the `seq` `after`."""
        return Stream(self._stream.continue_(after=after, **options))

    def close(self) -> None:
        """Stop watching. A generation that this client started is stopped, unless `background`."""
        _run(self._stream.close())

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
        self._client = AsyncClient(url, api_key=api_key, reconnect_timeout=reconnect_timeout)

    def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        id: str | None = None,
        **options: Any,
    ) -> Stream:
        """Start a generation. `options` are those of the protocol's `generate`, and `images`."""
        return Stream(self._client.generate(prompt, messages=messages, id=id, **options))

    def attach(self, id: str, *, subject: str | None = None) -> Stream:
        """Watch an existing generation from its first token."""
        return Stream(self._client.attach(id, subject=subject))

    def start(self, prompt: str | Sequence[int] | None = None, **options: Any) -> str:
        """As `generate`, but for someone else to watch. Returns the id."""
        return _run(self._client.start(prompt, **options))

    def read(self, id: str, *, subject: str | None = None) -> dict[str, Any]:
        """A generation as it stands. Reading it is not watching it."""
        return _run(self._client.read(id, subject=subject))

    def generations(
        self,
        *,
        chat: str | None = None,
        state: str | None = None,
        limit: int = 20,
        subject: str | None = None,
    ) -> list[dict[str, Any]]:
        """The newest `limit` generations, each as `read` gives it."""
        return _run(self._client.generations(chat=chat, state=state, limit=limit, subject=subject))

    def stop(self, id: str, *, subject: str | None = None) -> None:
        """Stop a generation for good, without watching it."""
        _run(self._client.stop(id, subject=subject))

    def delete(self, id: str, *, subject: str | None = None) -> None:
        """Stop a generation, and erase its prompt and its reply."""
        _run(self._client.delete(id, subject=subject))

    def embed(self, inputs: str | Sequence[str], **options: Any) -> list[list[float]]:
        """A vector for each input. `options` are the other fields of `POST /v1/embeddings`."""
        return _run(self._client.embed(inputs, **options))

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> list[dict[str, Any]]:
        """The `index` and `relevance_score` of each document, best first."""
        return _run(self._client.rerank(query, documents, **options))

    def mint_token(self, subject: str, **claims: Any) -> str:
        """A token for one end user. `claims` are the other fields of `POST /v1/tokens`."""
        return _run(self._client.mint_token(subject, **claims))

    def close(self) -> None:
        """Close every stream that is still open."""
        _run(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
