"""Who is calling, and how a request says so."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenwire.errors import TokenwireError


@dataclass(frozen=True)
class Caller:
    """A program with an API key, or an end user with a token minted from one."""

    owner: str  # whose generations the caller sees
    expires_at: int | None = None  # only a token expires
    signing_key: bytes | None = field(default=None, repr=False)  # only an API key has one


def bearer(headers: Mapping[str, str]) -> str | None:
    scheme, _, credential = headers.get("authorization", "").partition(" ")
    return credential.strip() if scheme.lower() == "bearer" else None


def unauthorized(message: str) -> TokenwireError:
    return TokenwireError("unauthorized", message)
