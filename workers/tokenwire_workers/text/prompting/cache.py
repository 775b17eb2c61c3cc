"""Recent prompts' ids, so that the choices of one call are rendered and tokenised once."""

import hashlib
import time
from collections.abc import Callable

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.errors import TokenwireError
from tokenwire.recent import Recent

_MOST_PROMPTS = 256
_MOST_TOKENS = 2**20  # about 40 MB
_SECONDS = 600  # a template may write the date

# Of a refusal only the fields are kept, since its traceback would keep the request alive.
_Entry = list[int] | dict[str, str | float]


class PromptCache:
    """Gives one list of ids, or one refusal, to a key's requests that differ only in seeds."""

    def __init__(self) -> None:
        least = _MOST_TOKENS // _MOST_PROMPTS
        self._recent = Recent[_Entry](_MOST_TOKENS, lambda entry: max(len(entry), least))

    def get(self, claim: Claim, context: int, encode: Callable[[], list[int]]) -> list[int]:
        """Nobody may change the list."""

        def make() -> _Entry:
            try:
                return encode()
            except TokenwireError as refusal:
                if refusal.code == "stream_lost":  # of an image; the next claim may have it
                    raise
                return refusal.fields()

        digest = hashlib.sha256(claim.request.model_dump_json(exclude={"seed"}).encode()).digest()
        key = keys.tenant_of(claim.address), context, digest, time.monotonic() // _SECONDS
        if isinstance(entry := self._recent.get(key, make), dict):
            raise TokenwireError.from_fields(entry)
        return entry
