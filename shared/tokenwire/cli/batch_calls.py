"""The HTTP calls of `tokenwire batch`. A request is sent by one thread, and awaited by another."""

import json
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from tokenwire.cli.remote import gateway_url, headers
from tokenwire.settings import ClientSettings

_SEND_SECONDS = 60
_PASSING_STATUSES = (429, 502, 503, 529)
_PASSING_CODES = ("unavailable", "stream_lost")


class Answer(NamedTuple):
    status: int
    body: dict[str, Any]
    request_id: str | None = None
    retry_after: float = 1

    @classmethod
    def outage(cls, cause: object) -> "Answer":
        return cls(503, {"error": {"message": f"can't reach the gateway: {cause}"}})

    @property
    def error(self) -> dict[str, Any]:
        error = self.body.get("error")
        return error if isinstance(error, dict) else {}

    @property
    def is_worth_retrying(self) -> bool:
        return self.status in _PASSING_STATUSES or self.error.get("code") in _PASSING_CODES


class Call:
    """One request, which is sent at once. Its body is not kept while the answer is awaited."""

    def __init__(self, settings: ClientSettings, subject: str, url: str, body: dict[str, Any]):
        self.model = str(body.get("model"))
        self._gateway, self._url = urlsplit(gateway_url(settings)), url
        self._headers = {"Content-Type": "application/json", **headers(settings)}
        self._query = "?" + urlencode({"subject": body.get("subject") or subject}, errors="replace")
        self._failure: OSError | None = None
        try:
            # Half of a surrogate pair goes as the escape that it came as.
            self._send(url, json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace"))
        except OSError as error:
            self._failure = error

    def answer(self) -> Answer:
        try:
            if self._failure:
                raise self._failure
            answer = self._receive()
            if self._url == "/v1/generations" and answer.status == 200:
                # This route only starts it, and it runs for as long as it is watched.
                path = f"{self._url}/{answer.body['id']}"
                self._send(f"{path}/events")
                with closing(self._connection):
                    self._connection.getresponse().read()
                self._send(path)
                if (answer := self._receive()).body.get("state") != "done":
                    return Answer.outage("it left before the reply's end")
            return answer
        except (OSError, HTTPException, ValueError, KeyError) as error:
            return Answer.outage(error)

    def _send(self, path: str, data: bytes | None = None) -> None:
        kind = HTTPSConnection if self._gateway.scheme == "https" else HTTPConnection
        self._connection = connection = kind(self._gateway.netloc, timeout=_SEND_SECONDS)
        connection.connect()
        target = self._gateway.path + path + self._query
        with suppress(ConnectionError):  # a refusal may come before the body's end
            connection.request("POST" if data else "GET", target, data, self._headers)
        # A reply may take any time, so TCP has to find a dead connection.
        connection.sock.settimeout(None)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SEND_SECONDS)

    def _receive(self) -> Answer:
        with closing(self._connection):
            response = self._connection.getresponse()
            data, status = response.read(), response.status
        if not data.lstrip().startswith(b"{"):  # a proxy's page, which is no outage if it is a 413
            page = {"error": {"message": f"HTTP {status} from something that is no gateway"}}
            return Answer(status if status == 413 else 503, page)
        wait = response.getheader("retry-after", "")
        seconds = int(wait) if wait.isdigit() else 1
        return Answer(status, json.loads(data), response.getheader("x-request-id"), seconds)
