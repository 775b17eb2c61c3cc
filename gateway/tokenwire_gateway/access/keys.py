"""The configured API keys."""

import hashlib

from tokenwire.settings import GatewaySettings
from tokenwire_gateway.access import tokens
from tokenwire_gateway.access.caller import ApiKey, Caller, unauthorized


class Authenticator:
    """Finds the caller behind an API key, or behind a token minted from one."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.requires_keys = bool(settings.api_keys)
        self._anonymous = Caller(ApiKey(usage_days=settings.usage_days))
        # By digest, so that the time of a look-up says nothing about a key.
        self._keys: dict[bytes, ApiKey] = {}
        for entry in settings.api_keys:
            name, key = entry.split(":", 1)
            signing_key = tokens.signing_key(name, key)
            self._keys[_digest(key)] = ApiKey(name, signing_key, usage_days=settings.usage_days)

    def identify(self, credential: str | None) -> Caller:
        if not self.requires_keys:
            return self._anonymous
        if not credential:
            raise unauthorized("send an API key or a token as `Authorization: Bearer ...`")
        if key := self._keys.get(_digest(credential)):
            return Caller(key).noted()
        return tokens.verify(credential, self._keys.values()).noted()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
