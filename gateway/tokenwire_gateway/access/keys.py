"""Who is calling: the holder of an API key, or an end user with a token minted from one."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import jwt

from tokenwire.errors import TokenwireError, invalid

_ALGORITHM = "HS256"


def unauthorized(message: str) -> TokenwireError:
    return TokenwireError("unauthorized", message)


def bearer(headers: Mapping[str, str]) -> str | None:
    scheme, _, credential = headers.get("authorization", "").partition(" ")
    return credential.strip() if scheme.lower() == "bearer" else None


@dataclass(frozen=True)
class Caller:
    owner: str
    expires_at: int | None = None
    signing_key: bytes | None = field(default=None, repr=False)

    def mint(self, subject: str, expires_at: int) -> str:
        if self.signing_key is None:
            raise invalid("tokens are minted from API keys, and TOKENWIRE_API_KEYS is not set")
        claims = {"iss": self.owner, "sub": subject, "exp": expires_at}
        return jwt.encode(claims, self.signing_key, _ALGORITHM)


class Access:
    def __init__(self, api_keys: list[str]) -> None:
        self.requires_keys = bool(api_keys)
        # By digest, so that the time of a look-up says nothing about a key.
        self._holders: dict[bytes, Caller] = {}
        for name, key in (entry.split(":", 1) for entry in api_keys):
            # Slow on purpose: an end user could otherwise test guesses of the key on a token.
            signing_key = hashlib.scrypt(key.encode(), salt=name.encode(), n=2**14, r=8, p=1)
            self._holders[_digest(key)] = Caller(name, signing_key=signing_key)

    def identify(self, credential: str | None) -> Caller:
        if not self.requires_keys:
            return Caller("")
        if not credential:
            raise unauthorized("send an API key or a token as `Authorization: Bearer ...`")
        return self._holders.get(_digest(credential)) or self._read_token(credential)

    def _read_token(self, token: str) -> Caller:
        try:
            name = jwt.decode(token, options={"verify_signature": False}).get("iss")
            # A name has several keys while one replaces another.
            for holder in self._holders.values():
                if holder.owner == name and holder.signing_key:
                    try:
                        claims = jwt.decode(token, holder.signing_key, [_ALGORITHM])
                    except jwt.InvalidSignatureError:
                        continue
                    return Caller(f"{name}:{claims['sub']}", claims["exp"])
        except jwt.ExpiredSignatureError:
            raise unauthorized("the token has expired") from None
        except (jwt.InvalidTokenError, RecursionError):
            pass
        raise unauthorized("the API key or token is not valid")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
