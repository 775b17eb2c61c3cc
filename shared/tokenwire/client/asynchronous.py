"""The asyncio client, on which the blocking one is built."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self
from urllib.parse import quote
from weakref import WeakSet, finalize

from tokenwire import limits
from tokenwire.client import http
from tokenwire.client.images import with_images
from tokenwire.client.link import ApiKey, Gateways, Reconnector, socket_url
from tokenwire.client.transcript import Draft, Reply, Token, Transcript
from tokenwire.errors import TokenwireError
from tokenwire.settings import DEFAULT_URL

# Leaving a stream waits this long for its stop to be confirmed. After that, the lack of a viewer
# pauses the generation anyway.
_LEAVE_TIMEOUT = 5.0


class AsyncStream(Reply):
    """One generation. It starts when it is first awaited, entered or iterated."""

    def __init__(self, client: "AsyncClient", transcript: Transcript) -> None:
        self._client = client
        self._transcript = transcript
        self._link = Reconnector(client._gateways, transcript)
        self._reading = asyncio.Lock()
        # Or a stream that nobody can read any more would still count as a viewer.
        finalize(self, self._link.abandon)

    async def _read_until(self, condition: Callable[[], object]) -> None:
        # Two tasks may wait at once, for example one that iterates and one that stops.
        while not (condition() or self._transcript.ended):
            self._client._live.add(self)
            async with self._reading:
                if not (condition() or self._transcript.ended):
                    await self._link.advance()
        if self._transcript.ended:
            self._client._live.discard(self)

    async def _start(self) -> Self:
        await self._read_until(lambda: self._transcript.seq >= 0)
        if self._transcript.seq < 0 and self._transcript.error:
            raise self._transcript.error
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        await self._read_until(lambda: self._transcript.unread)
        if self._transcript.unread:
            return self._transcript.unread.popleft()
        raise self._transcript.error or StopAsyncIteration

    async def updates(self) -> AsyncIterator[Token | Draft]:
        """The tokens, and between them the drafts of a generation that asked for `drafts`."""
        while True:
            await self._read_until(self._transcript.has_update)
            if (update := self._transcript.take_update()) is None:
                return
            yield update

    async def stop(self) -> None:
        """Stop the generation for good and wait for its end. Unread tokens can still be read."""
        # Until it is accepted, the id may be another request's.
        await self._start()
        if self._transcript.ended:
            return
        await self._link.stop()
        await self._read_until(lambda: self._transcript.ended)
        if self._transcript.error and not self._transcript.finish_reason:
            raise self._transcript.error

    async def end_thinking(self) -> None:
        """Have the model end its thinking, and answer. A reply that isn't thinking is unchanged."""
        await self._start()
        if not self._transcript.ended:
            path, subject = f"{_path(self.id)}/end_thinking", self._transcript.subject
            await http.call(self._client._gateways, "POST", path, subject=subject)

    def continue_(self, *, after: int | None = None, **options: Any) -> "AsyncStream":
        """A new generation that begins with this one's tokens, or those up to the `seq` `after`."""
        return self._client.generate(**self._transcript.continuation(after, options))

    async def close(self) -> None:
        """Stop watching. A generation that this client started is stopped, unless `background`."""
        request = self._transcript.request
        if self in self._client._live and request is not None and not request.get("background"):
            with suppress(TimeoutError, TokenwireError):
                await asyncio.wait_for(self.stop(), _LEAVE_TIMEOUT)
        if not self._transcript.ended:
            self._transcript.error = TokenwireError("closed", "the stream was closed")
        await self._link.close()
        self._client._live.discard(self)

    async def __aenter__(self) -> Self:
        return await self._start()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class AsyncClient:
    """Starts and attaches to generations, from asyncio.

    `url` is one gateway, or several to try in turn. `api_key` may be a function for tokens,
    `async` or not. With a key, `subject` acts as that end user.
    """

    def __init__(
        self,
        url: str | Sequence[str] = DEFAULT_URL,
        *,
        api_key: ApiKey = None,
        reconnect_timeout: float = 60,
    ) -> None:
        urls = [socket_url(each) for each in ([url] if isinstance(url, str) else url)]
        if not urls:
            raise ValueError("url: give at least one gateway")
        self._gateways = Gateways(urls, reconnect_timeout, api_key)
        self._live: WeakSet[AsyncStream] = WeakSet()  # the streams that have begun, and not ended

    def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        id: str | None = None,
        subject: str | None = None,
        **options: Any,
    ) -> AsyncStream:
        """Start a generation. `options` are those of the protocol's `generate`, and `images`."""
        request = with_images({"prompt": prompt, "messages": messages, **options})
        request = json.loads(json.dumps(request))  # a retry must send the very same request
        transcript = Transcript(secrets.token_hex(12) if id is None else id, request, subject)
        return AsyncStream(self, transcript)

    def attach(self, id: str, *, subject: str | None = None) -> AsyncStream:
        """Watch an existing generation from its first token."""
        return AsyncStream(self, Transcript(id, None, subject))

    async def start(self, /, prompt: str | Sequence[int] | None = None, **options: Any) -> str:
        """As `generate`, but for someone else to watch. Returns the id."""
        # With an id, a second gateway can be asked without starting a second generation.
        body = {"prompt": prompt, **options, "id": options.get("id") or secrets.token_hex(12)}
        started = await http.call(self._gateways, "POST", "/v1/generations", with_images(body))
        return str(started["id"])

    async def read(self, id: str, *, subject: str | None = None) -> dict[str, Any]:
        """A generation as it stands. Reading it is not watching it."""
        return dict(await http.call(self._gateways, "GET", _path(id), subject=subject))

    async def generations(
        self,
        *,
        chat: str | None = None,
        state: str | None = None,
        limit: int = 20,
        subject: str | None = None,
    ) -> list[dict[str, Any]]:
        """The newest `limit` generations, each as `read` gives it."""
        found: list[dict[str, Any]] = []
        query: dict[str, Any] = {"chat": chat, "state": state, "subject": subject}
        while True:
            query["limit"] = min(limit - len(found), limits.PAGE)
            page = await http.call(self._gateways, "GET", "/v1/generations", **query)
            found += page["data"]
            if not page["has_more"] or len(found) >= limit:
                return found
            query["after"] = page["next"]

    async def stop(self, id: str, *, subject: str | None = None) -> None:
        """Stop a generation for good, without watching it."""
        await http.call(self._gateways, "POST", f"{_path(id)}/stop", subject=subject)

    async def delete(self, id: str, *, subject: str | None = None) -> None:
        """Stop a generation, and erase its prompt and its reply."""
        await http.call(self._gateways, "DELETE", _path(id), subject=subject)

    async def embed(self, /, inputs: str | Sequence[str], **options: Any) -> list[list[float]]:
        """A vector for each input. `options` are the other fields of `POST /v1/embeddings`."""
        texts = [inputs] if isinstance(inputs, str) else list(inputs)
        body = {"input": texts, **options, "encoding_format": "float"}
        answer = await http.call(self._gateways, "POST", "/v1/embeddings", body)
        return [each["embedding"] for each in answer["data"]]

    async def rerank(
        self, /, query: str, documents: Sequence[str], **options: Any
    ) -> list[dict[str, Any]]:
        """The `index` and `relevance_score` of each document, best first."""
        body = {"query": query, "documents": documents, **options}
        return list((await http.call(self._gateways, "POST", "/v1/rerank", body))["results"])

    async def mint_token(self, /, subject: str, **claims: Any) -> str:
        """A token for one end user. `claims` are the other fields of `POST /v1/tokens`."""
        body = {"subject": subject, **claims}
        return str((await http.call(self._gateways, "POST", "/v1/tokens", body))["token"])

    async def close(self) -> None:
        """Close every stream that is still open."""
        await asyncio.gather(*(stream.close() for stream in list(self._live)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _path(id: str) -> str:
    if not id:  # which would be the path of the list
        raise ValueError("id: must not be empty")
    return f"/v1/generations/{quote(id, safe='')}"
