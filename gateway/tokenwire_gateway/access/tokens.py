"""Short-lived tokens for end users: JWTs, signed with a key derived from an API key."""

import hashlib
from collections.abc import Iterable

import jwt

from tokenwire.errors import invalid
from tokenwire_gateway.access.caller import Caller, unauthorized

_ALGORITHM = "HS256"


def signing_key(name: str, api_key: str) -> bytes:
    # Slow on purpose: an end user could otherwise test guesses of the key on a token.
    return hashlib.scrypt(api_key.encode(), salt=name.encode(), n=2**14, r=8, p=1)


def mint(issuer: Caller, subject: str, expires_at: int) -> str:
    if issuer.signing_key is None:
        raise invalid("tokens are minted from API keys, and TOKENWIRE_API_KEYS is not set")
    claims = {"iss": issuer.owner, "sub": subject, "exp": expires_at}
    return jwt.encode(claims, issuer.signing_key, _ALGORITHM)


def verify(token: str, issuers: Iterable[Caller]) -> Caller:
    """The end user for whom one of `issuers` minted `token`."""
    try:
        name = jwt.decode(token, options={"verify_signature": False}).get("iss")
        # A name has several keys while one replaces another.
        for issuer in issuers:
            if issuer.owner == name and issuer.signing_key:
                try:
                    claims = jwt.decode(token, issuer.signing_key, [_ALGORITHM])
                except jwt.InvalidSignatureError:
                    continue
                return Caller(f"{name}:{claims['sub']}", claims["exp"])
    except jwt.ExpiredSignatureError:
        raise unauthorized("the token has expired") from None
    except (jwt.InvalidTokenError, RecursionError):
        pass
    raise unauthorized("the API key or token is not valid")
