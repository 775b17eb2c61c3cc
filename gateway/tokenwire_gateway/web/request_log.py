"""A log line and a span for each call. Neither holds a path, a query or a body: only the route."""

import logging
import re
import secrets
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenwire.errors import TokenwireError
from tokenwire.logs import about
from tokenwire.tracing import end_span, start_span, traceparent_of
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.access.calls import ServedCall, current_call
from tokenwire_gateway.web.errors import status_of

_API = ("/v1/", "/v2/")
_PROBES = ("/health", "/ready", "/metrics")
_ID_HEADERS = (b"x-request-id", b"request-id")  # Anthropic's SDK reads the second
_CLIENT_LEFT = 499  # nginx's status for a call that got no answer
_STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")

log = logging.getLogger(__name__)


def logged(app: ASGIApp, socket_routes: tuple[str, ...]) -> ASGIApp:
    """Give each request an id, and log it when its answer or its socket has ended."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await app(scope, receive, send)
        headers, path = Headers(scope=scope), scope["path"]
        given = headers.get("x-request-id", "")
        call = ServedCall(
            request_id=given if re.fullmatch(r"[ -~]{1,200}", given) else secrets.token_hex(12),
            method=scope.get("method", "GET"),
            route=path if path in socket_routes else None,
            traceparent=headers.get("traceparent"),
            routine=not path.startswith(_API),
        )

        # No coroutine of its own, since every token passes through here.
        def send_and_record(message: Message) -> Awaitable[None]:
            if message["type"] in _STARTS:
                call.status = message.get("status", 101)
                echoes = [(name, call.request_id.encode()) for name in _ID_HEADERS]
                message = {**message, "headers": [*message.get("headers", ()), *echoes]}
            elif message["type"] == "websocket.close":
                call.status, call.close_code = call.status or 403, message.get("code")
            return send(message)

        is_api = path.startswith(_API)
        with _serving(call, traced=is_api and scope["type"] == "http"):
            try:
                await app(scope, receive, send_and_record)
            finally:
                call.route = getattr(scope.get("route"), "path_format", call.route)
                if scope["type"] == "websocket":  # each of its commands may be about another
                    call.subject = call.generation = None
                call.routine = path in _PROBES or (not is_api and (call.status or 0) < 400)
        return None

    return serve


@contextmanager
def logged_command(name: str, caller: Caller) -> Iterator[None]:
    """For a command on a socket that starts a generation, whether it is accepted or refused."""
    socket = current_call.get()
    assert socket
    call = replace(socket, method=name, subject=caller.subject, status=None, generation=None)
    with _serving(call, traced=True):
        try:
            yield
            call.status = 200
        except TokenwireError as error:
            call.status, call.error = status_of(error), error.code
            raise


@contextmanager
def _serving(call: ServedCall, traced: bool) -> Iterator[None]:
    began = time.monotonic()
    span = start_span(call.traceparent, "SERVER", call.method) if traced else None
    if traced:
        call.traceparent = traceparent_of(span) if span else None
    outer = current_call.set(call)
    try:
        yield
    finally:
        current_call.reset(outer)
        status = call.status or _CLIENT_LEFT
        line = about(
            call.generation,
            request_id=call.request_id,
            key=call.key,
            subject=call.subject,
            method=call.method,
            route=call.route,
            status=status,
            error=call.error,
            left_out=call.left_out,
            close_code=call.close_code,
            duration_ms=round((time.monotonic() - began) * 1000),
        )
        log.log(logging.DEBUG if call.routine else logging.INFO, "request", extra=line)
        if span:
            span.update_name(f"{call.method} {call.route or ''}".strip())
            attributes = {
                "http.request.method": call.method if call.method.isupper() else None,
                "http.route": call.route,
                "http.response.status_code": status,
                "tokenwire.request_id": call.request_id,
                "tokenwire.key": call.key,
                "tokenwire.generation": call.generation,
            }
            end_span(span, attributes, str(status) if status >= 500 else None)
