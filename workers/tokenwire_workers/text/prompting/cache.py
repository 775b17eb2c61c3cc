"""Recent prompts' ids, so that the choices of one call are rendered and tokenised once."""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenwire.errors import TokenwireError
from tokenwire.request import Request

_MOST_PROMPTS = 256
_MOST_TOKENS = 2**20  # about 40 MB
_SECONDS = 600  # a template may write the date


@dataclass
class _Entry:
    """One prompt's ids, or its refusal, from when the first choice has worked that out."""

    made_at: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)
    ids: list[int] = field(default_factory=list)
    refusal: TokenwireError | None = None


class PromptCache:
    """Gives one list of ids to a key's requests that differ only in their seeds."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, int, bytes], _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self, tenant: str, context: int, request: Request, encode: Callable[[], list[int]]
    ) -> list[int]:
        """Choices that come together wait for the first. Nobody may change the list."""
        digest = hashlib.sha256(request.model_dump_json(exclude={"seed"}).encode()).digest()
        entry = self._entry((tenant, context, digest))
        with entry.lock:
            if not (entry.ids or entry.refusal):
                try:
                    entry.ids = encode()
                except TokenwireError as refusal:
                    if refusal.code == "stream_lost":  # of an image; the next claim may have it
                        raise
                    entry.refusal = _without_frames(refusal)
                self._trim()
        if entry.refusal:
            raise _without_frames(entry.refusal)
        return entry.ids

    def _entry(self, key: tuple[str, int, bytes]) -> _Entry:
        with self._lock:
            entry = self._entries.pop(key, None)
            if not entry or time.monotonic() - entry.made_at > _SECONDS:
                entry = _Entry()
            self._entries[key] = entry
            return entry

    def _trim(self) -> None:
        with self._lock:
            tokens = sum(len(entry.ids) for entry in self._entries.values())
            while tokens > _MOST_TOKENS or len(self._entries) > _MOST_PROMPTS:
                tokens -= len(self._entries.popitem(last=False)[1].ids)


def _without_frames(error: TokenwireError) -> TokenwireError:
    """A traceback would keep the request alive."""
    return TokenwireError(error.code, error.message, param=error.param)
