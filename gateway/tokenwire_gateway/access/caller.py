"""Who is calling, how a request says so, and what that caller may do."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic import BaseModel, Field

from tokenwire.bus.accounts.account import Account, Limits
from tokenwire.bus.messages import RANKS
from tokenwire.errors import TokenwireError, invalid
from tokenwire.jobs import Job
from tokenwire.protocol import ID_PATTERN
from tokenwire.request import Request
from tokenwire.settings import GatewaySettings
from tokenwire.spans import request_attributes
from tokenwire.validation import validate
from tokenwire_gateway.access.calls import current_call
from tokenwire_gateway.access.policy import (
    Claims,
    Policy,
    cap_priority,
    cap_reply,
    cap_tokens,
    forbidden,
    impose_system,
)


class EndUser(BaseModel):
    subject: str = Field(strict=True, min_length=1, max_length=256)


@dataclass
class ApiKey:
    """One configured key. A reload changes its policy in place, so open sockets follow."""

    settings: GatewaySettings = field(repr=False)
    name: str = ""
    secret: str = field(default="", repr=False)  # empty with keys off
    policy: Policy = field(default_factory=Policy)
    signing_key: bytes | None = field(default=None, repr=False)  # once it has been derived
    revoked: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True)
class Caller:
    """A program with an API key, or an end user with a token minted from one."""

    api_key: ApiKey
    subject: str | None = None
    expires_at: int | None = None  # only a token expires
    claims: Claims = field(default_factory=Claims)

    @property
    def key(self) -> str:
        """The key's name."""
        return self.api_key.name

    @property
    def owner(self) -> str:
        """Whose generations the caller sees."""
        return self.key if self.subject is None else f"{self.key}:{self.subject}"

    @property
    def revoked(self) -> asyncio.Event:
        """Set when the key is removed."""
        return self.api_key.revoked

    def acting_as(self, subject: object) -> "Caller":
        """A key's holder as one of its end users. None changes nothing."""
        if subject is None:
            return self
        if self.expires_at:
            raise forbidden("subject: only an API key may act as an end user", "subject")
        named = validate(EndUser, {"subject": subject}).subject
        if self.subject not in (None, named):
            raise invalid("subject: the query and the body name different ones", "subject")
        return replace(self, subject=named).noted()

    def for_user(self, user: object) -> "Caller":
        """For a call with OpenAI's `user` or Anthropic's `metadata.user_id`."""
        applies = self.api_key.policy.user_is_subject and self.subject is None
        return self.acting_as(user or None) if applies else self

    def noted(self) -> "Caller":
        """Put the caller in the current call's log line."""
        if call := current_call.get():
            call.key, call.subject = self.key, self.subject
        return self

    def may_use(self, model: str) -> bool:
        lists = (self.api_key.policy.models, self.claims.models)
        return all(models is None or model in models for models in lists)

    def choose_model(self, model: str | None) -> str | None:
        """The model asked for, or else the only one that the caller may use."""
        if model is None:
            allowed = self.claims.models or self.api_key.policy.models or []
            return allowed[0] if len(allowed) == 1 else None
        if not self.may_use(model):
            raise forbidden(f"model: you may not use {model!r}", "model")
        return model

    def permit(self, requests: Sequence[Request], model: str) -> list[Request]:
        """A call's requests as the key's policy and the token's claims let them run."""
        self.check_generation(None)
        self.choose_model(model)
        ceilings = (self.api_key.policy.max_priority, self.claims.max_priority)
        highest = max((each or "high" for each in ceilings), key=RANKS.__getitem__)
        permitted = [cap_priority(request, highest) for request in requests]
        if self.claims.system is not None:
            permitted = [impose_system(request, self.claims.system) for request in permitted]
        if self.claims.max_tokens is not None:
            permitted = cap_tokens(permitted, self.claims.max_tokens)
        if most := self.api_key.policy.max_tokens:
            permitted = [cap_reply(request, most) for request in permitted]
        return permitted

    def check_generation(self, id: str | None) -> None:
        """Before watching, reading or stopping `id`. None stands for any other act."""
        if id and (call := current_call.get()) and re.fullmatch(ID_PATTERN, id):
            call.generation = id
        if self.revoked.is_set():
            raise key_removed()
        if self.claims.generation not in (None, id):
            raise forbidden(f"this token may only watch and stop {self.claims.generation}")

    @property
    def account(self) -> Account:
        policy, call = self.api_key.policy, current_call.get()
        return Account(
            key=self.key,
            subject=self.subject,
            weight=policy.weight,
            max_priority=policy.max_priority,
            key_limits=Limits.model_construct(
                **{name: getattr(policy, name) for name in Limits.model_fields}
            ),
            user_limits=None if self.subject is None else policy.per_user,
            request_id=call.request_id if call else None,
            traceparent=call.traceparent if call else None,
        )

    def account_for(self, request: Request, job: Job, webhook: str | None) -> Account:
        """The account of a new generation, whose end is counted and announced."""
        account, settings = self.account, self.api_key.settings
        if account.traceparent:
            account = replace(account, traced=json.dumps(request_attributes(request)))
        if job == "count":
            return account
        account = replace(account, usage_days=settings.usage_days)
        if not self.api_key.policy.webhook:
            return account
        repeated = request.model_dump_json(include={"chat", "metadata"})
        kinds, patience = f"generation {webhook or ''}", round(settings.webhook_timeout * 1000)
        return replace(account, webhook=repeated, webhook_kinds=kinds, webhook_ms=patience)


def bearer(headers: Mapping[str, str]) -> str | None:
    """The key or token that a request bears, in OpenAI's header or in Anthropic's."""
    scheme, _, credential = headers.get("authorization", "").partition(" ")
    return credential.strip() if scheme.lower() == "bearer" else headers.get("x-api-key")


def unauthorized(message: str) -> TokenwireError:
    return TokenwireError("unauthorized", message)


def key_removed() -> TokenwireError:
    return unauthorized("the API key has been removed")
