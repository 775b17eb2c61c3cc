"""The configured API keys."""

import hashlib

from tokenwire_gateway.access import tokens
from tokenwire_gateway.access.caller import Caller, unauthorized


class Authenticator:
    """Finds the caller behind an API key, or behind a token minted from one."""

    def __init__(self, api_keys: list[str]) -> None:
        self.requires_keys = bool(api_keys)
        # By digest, so that the time of a look-up says nothing about a key.
        self._callers: dict[bytes, Caller] = {}
        for entry in api_keys:
            name, key = entry.split(":", 1)
            self._callers[_digest(key)] = Caller(name, signing_key=tokens.signing_key(name, key))

    def identify(self, credential: str | None) -> Caller:
        if not self.requires_keys:
            return Caller("")
        if not credential:
            raise unauthorized("send an API key or a token as `Authorization: Bearer ...`")
        if caller := self._callers.get(_digest(credential)):
            return caller
        return tokens.verify(credential, self._callers.values())


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
