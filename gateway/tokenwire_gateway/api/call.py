"""One HTTP call, in any dialect: whom it acts as, and the generations that it starts."""

import hashlib
import secrets
from collections.abc import Collection, Sequence
from typing import Annotated

from fastapi import Depends, Header
from fastapi import Request as HttpRequest

from tokenwire.bus.messages import Unwatched
from tokenwire.errors import TokenwireError
from tokenwire.request import Lenient, Request
from tokenwire.validation import Model, validate
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.api.answer import Answer, Followed, HangUp, Translator
from tokenwire_gateway.streams.generations import Accepted, Generations, RouteOptions, member_ids
from tokenwire_gateway.web.bodies import read_fields, validate_body
from tokenwire_gateway.web.dependencies import CallerDep, GenerationsDep


class HttpCall:
    """Applies `subject`, `user` and `Idempotency-Key`, so that no dialect has to."""

    def __init__(
        self,
        http: HttpRequest,
        generations: Generations,
        caller: Caller,
        idempotency_key: str | None,
    ) -> None:
        self.generations = generations
        self.caller = caller  # `read` may change it
        self._http = http
        self._retriable = bool(idempotency_key)
        self._name = secrets.token_hex(16)
        if idempotency_key:
            self._name = hashlib.sha256(idempotency_key.encode()).hexdigest()[:32]
        self._choices, self._hang_up = 1, HangUp.LEAVE

    async def read(self, model: type[Model], optional: bool = False) -> Model:
        """The body without its `subject`, whom the call acts as from then on."""
        fields = await read_fields(self._http, optional)
        subject = fields.pop("subject", None)
        validate(Lenient, {"subject": subject})  # as every field is checked for being text
        self.caller = self.caller.acting_as(subject)
        body = await validate_body(model, fields)
        self.caller = self.caller.for_user(getattr(body, "user", None))
        return body

    def name(self, prefix: str) -> str:
        """An id for the call's generation: the same for each retry under an Idempotency-Key."""
        return prefix + self._name

    async def start(
        self,
        id: str,
        requests: Sequence[Request],
        unwatched: Unwatched = "stop",
        options: RouteOptions = RouteOptions(),
    ) -> Accepted | None:
        """As `Generations.start`, except that what a retry may come back for only pauses."""
        if unwatched == "stop" and self._retriable:
            unwatched = "pause"
        elif unwatched == "stop":
            self._hang_up = HangUp.STOP if options.store else HangUp.ERASE
        self._choices = len(requests)
        if not self._retriable and id.endswith(self._name):
            options = options._replace(fresh=True)
        arguments = (self.caller, id, requests, unwatched, options)
        if not (self._retriable and id.endswith(self._name)):
            return await self.generations.start(*arguments)
        # A single choice has the call's id, and several don't, so neither meets the other.
        other_form = member_ids(id, 2 if len(requests) == 1 else 1)[0]
        try:
            if not await self.generations.exists(self.caller, other_form):
                return await self.generations.start(*arguments)
        except TokenwireError as error:
            if error.code != "conflict":
                raise
        raise TokenwireError("conflict", "Idempotency-Key: was used for a different request")

    def answer(
        self, id: str, translator: Translator, await_start: Collection[int] = (0,)
    ) -> Answer:
        """The answer for what `start` began or, without that, one that only watches `id`."""
        followed = Followed(self.caller, id, self._choices, self._hang_up)
        return Answer(self.generations, followed, translator, await_start)


async def _call(
    http: HttpRequest,
    generations: GenerationsDep,
    caller: CallerDep,
    idempotency_key: Annotated[
        str | None, Header(description="Names the generation, so that a retry gets the same reply")
    ] = None,
) -> HttpCall:
    return HttpCall(http, generations, caller, idempotency_key)


CallDep = Annotated[HttpCall, Depends(_call)]
