"""Short-lived tokens for end users: JWTs, signed with a key derived from an API key."""

import hashlib
from collections.abc import Iterable

import jwt
from pydantic import ValidationError
from pydantic_core import to_json

from tokenwire.errors import invalid
from tokenwire_gateway.access.caller import ApiKey, Caller, unauthorized
from tokenwire_gateway.access.policy import Claims

_ALGORITHM = "HS256"
_LENGTH = 8000  # it must fit in a proxy's header line, and in a socket's first frame


def signing_key(name: str, api_key: str) -> bytes:
    # Slow on purpose: an end user could otherwise test guesses of the key on a token.
    return hashlib.scrypt(api_key.encode(), salt=name.encode(), n=2**14, r=8, p=1)


def signing_key_of(key: ApiKey) -> bytes:
    """Derived ahead of its use, unless a token comes only moments after its key was added."""
    if key.signing_key is None:
        key.signing_key = signing_key(key.name, key.secret)
    return key.signing_key


def mint(issuer: ApiKey, subject: str, expires_at: int, claims: Claims) -> str:
    if not issuer.secret:
        raise invalid("tokens are minted from API keys: set TOKENWIRE_API_KEYS or a keys file")
    payload = {"iss": issuer.name, "sub": subject, "exp": expires_at}
    payload |= claims.model_dump(include=set(Claims.model_fields), exclude_none=True)
    token = jwt.PyJWS().encode(to_json(payload), signing_key_of(issuer), _ALGORITHM)
    if len(token) > _LENGTH:
        message = f"a token may have {_LENGTH} characters, and these claims make {len(token)}"
        raise invalid(message, "system" if claims.system else "models")
    return token


def verify(token: str, issuers: Iterable[ApiKey]) -> Caller:
    """The end user for whom one of `issuers` minted `token`."""
    try:
        unverified = jwt.decode(token, options={"verify_signature": False})
        # A name has several keys while one replaces another.
        for issuer in issuers:
            if issuer.name == unverified.get("iss"):
                try:
                    key = signing_key_of(issuer)
                    # The key says whom a token is for. Some that were minted name an audience too.
                    payload = jwt.decode(
                        token, key, [_ALGORITHM], {"require": ["sub", "exp"], "verify_aud": False}
                    )
                except jwt.InvalidSignatureError:
                    continue
                claims = Claims.model_validate(payload)
                return Caller(issuer, payload["sub"], payload["exp"], claims)
    except jwt.ExpiredSignatureError:
        raise unauthorized("the token has expired") from None
    except (jwt.InvalidTokenError, ValidationError, RecursionError):
        pass
    raise unauthorized("the API key or token is not valid")
