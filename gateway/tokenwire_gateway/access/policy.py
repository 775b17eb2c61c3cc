"""What the operator allows a key, and what a key's holder allows a token."""

import base64
import binascii
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, field_validator

from tokenwire.bus.accounts.account import Limits
from tokenwire.bus.messages import RANKS
from tokenwire.content import Text
from tokenwire.errors import TokenwireError
from tokenwire.protocol import ID_PATTERN
from tokenwire.request import Message, Priority, Request

Models = Annotated[list[Annotated[str, Field(min_length=1, max_length=512)]], Field(min_length=1)]


class Webhook(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    url: HttpUrl = Field(repr=False)
    secret: bytes = Field(repr=False)

    @field_validator("secret", mode="before")
    @classmethod
    def _decode(cls, secret: Any) -> bytes:
        wanted = "must be whsec_ and then base64, such as `openssl rand -base64 32` prints"
        if not isinstance(secret, str) or not secret.startswith("whsec_") or secret == "whsec_":
            raise ValueError(wanted)
        try:
            return base64.b64decode(secret.removeprefix("whsec_").encode(), validate=True)
        except binascii.Error:
            raise ValueError(wanted) from None


class Policy(Limits):
    """A key's table in the keys file, less the keys themselves."""

    models: Models | None = None
    weight: float = Field(1, ge=0.001, le=1_000_000)
    max_priority: Priority | None = None
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    user_is_subject: bool = False
    admin: bool = False
    operator: bool = False
    webhook: Webhook | None = None
    per_user: Limits = Limits()


class Claims(BaseModel):
    """What a token's holder is confined to. With none, it may do what its key may."""

    model_config = ConfigDict(strict=True, frozen=True)

    models: Models | None = None
    max_tokens: int | None = Field(None, ge=1, lt=2**31, description="For all choices together")
    max_priority: Priority | None = None
    system: str | None = Field(None, min_length=1, description="The token's holder can read it")
    generation: str | None = Field(
        None, pattern=ID_PATTERN, description="Allows only watching and stopping this one"
    )


def forbidden(message: str, param: str | None = None) -> TokenwireError:
    return TokenwireError("forbidden", message, param=param)


def cap_priority(request: Request, highest: Priority) -> Request:
    if RANKS[request.priority] >= RANKS[highest]:
        return request
    if "priority" in request.model_fields_set:
        message = f"priority: may be at most {highest!r}, got {request.priority!r}"
        raise forbidden(message, "priority")
    return request.model_copy(update={"priority": highest})


def cap_tokens(requests: Sequence[Request], ceiling: int) -> list[Request]:
    """The ceiling is for all choices together. Those that name no length share it."""
    share = max(1, ceiling // len(requests))
    lengths = [share if each.max_tokens is None else each.max_tokens for each in requests]
    if (total := sum(lengths)) > ceiling:
        message = f"max_tokens: this token allows {ceiling} for all choices together, got {total}"
        raise forbidden(message, "max_tokens")
    return [
        request.model_copy(update={"max_tokens": length})
        for request, length in zip(requests, lengths, strict=True)
    ]


def cap_reply(request: Request, most: int) -> Request:
    """A key's `max_tokens`. More is not refused, since agents ask for far more than they use."""
    length = most if request.max_tokens is None else min(most, request.max_tokens)
    return request.model_copy(update={"max_tokens": length})


def impose_system(request: Request, system: str) -> Request:
    """Lead with `system`, and refuse whatever could replace it."""
    for name in ("prompt", "echo", "chat_template_kwargs"):
        if getattr(request, name):
            raise forbidden(f"{name}: not allowed, since this token sets the system prompt", name)
    leading = Message(role="system", content=(Text(system),))
    messages = request.messages or []
    if messages[0] == leading:  # a stored conversation that goes on
        messages = messages[1:]
    if any(message.role in ("system", "developer") for message in messages):
        message = "this token sets the system prompt: send no instructions or system message"
        raise forbidden(message, "messages")
    return request.model_copy(update={"messages": [leading, *messages]})
