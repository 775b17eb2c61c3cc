"""One request in each dialect, and its reply read back out of the answer."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.http import ask, numbered, payloads
from tests.support.wire import Wire, text_of
from tokenwire import TokenwireError
from tokenwire_gateway.web.errors import status_of


class Reply(NamedTuple):
    id: str
    text: str
    end: str  # in the dialect's own words


@dataclass(frozen=True)
class Dialect:
    path: str
    body: Callable[..., dict]  # from a text and options under the protocol's names
    read: Callable[..., Reply]  # from the response and a function that GETs as the same caller

    def post(self, gateway, text, headers=None, params=None, **options):
        body = self.body(text, **options)
        return gateway.http.post(self.path, json=body, headers=headers, params=params)

    def refusal(self, gateway, text, headers, **options):
        """The status with which the request is refused, if it is."""
        response = self.post(gateway, text, headers, **options)
        return None if response.is_success else response.status_code

    def call(self, gateway, text, headers=None, params=None, **options):
        response = self.post(gateway, text, headers, params, **options)
        if not response.is_success:
            raise TokenwireError(response.json()["error"]["code"], response.text)
        query = {"subject": options["subject"]} if "subject" in options else params
        return self.read(response, lambda url: gateway.http.get(url, headers=headers, params=query))


@dataclass(frozen=True)
class SocketDialect:
    path: str
    command: str
    body: Callable[..., dict]
    read: Callable[..., Reply | None]  # from the frames so far, once they are all

    def refusal(self, gateway, text, headers, **options):
        try:
            self.call(gateway, text, headers, **options)
        except TokenwireError as error:
            return status_of(error)

    def call(self, gateway, text, headers=None, **options):
        with Wire(f"ws://127.0.0.1:{gateway.port}{self.path}", additional_headers=headers) as wire:
            wire.send(self.command, **self.body(text, **options))
            frames = []
            while (frame := wire.receive())["type"] != "error":
                frames.append(frame)
                if reply := self.read(frames):
                    return reply
        error = frame.get("error", frame)
        raise TokenwireError(error["code"], error["message"])


def _read_frames(frames):
    if (done := frames[-1])["type"] != "done":
        return None
    return Reply(done["id"], text_of(frames), done["finish_reason"])


def _read_response_events(frames):
    if frames[-1]["type"] not in ("response.completed", "response.incomplete", "response.failed"):
        return None
    deltas = [frame["delta"] for frame in frames if frame["type"] == "response.output_text.delta"]
    return Reply(frames[-1]["response"]["id"], "".join(deltas), frames[-1]["response"]["status"])


def _chat(text, system=None, **options):
    first = [{"role": "system", "content": system}] if system else []
    return {"messages": first + ask(text), **options}


def _read_generation(response, get):
    id = response.json()["id"]
    lines = get(f"/v1/generations/{id}/events").text.split("\n")
    return _read_frames([event for _, event in numbered(lines)])


def _completion(text, system=None, **options):
    """As the tiny models' template would render the chat."""
    first = f"[system]{system}<|end|>" if system else ""
    return {"prompt": f"{first}[user]{text}<|end|>[assistant]", **options}


def _read_choice(response, get):
    whole = response.json()
    choice = whole["choices"][0]
    text = choice["text"] if "text" in choice else choice["message"]["content"]
    return Reply(whole["id"], text, choice.get("native_finish_reason") or choice["finish_reason"])


def _response(text, system=None, max_tokens=None, **options):
    return {"input": text, "instructions": system, "max_output_tokens": max_tokens, **options}


def _read_response(response, get):
    whole = response.json()
    parts = [part for item in whole["output"] for part in item["content"]]
    return Reply(whole["id"], "".join(part["text"] for part in parts), whole["status"])


def _message(text, max_tokens=16, **options):
    return {"model": "tiny", "messages": ask(text), "max_tokens": max_tokens, **options}


def _read_message(response, get):
    whole = response.json()
    return Reply(
        whole["id"], "".join(block["text"] for block in whole["content"]), whole["stop_reason"]
    )


def _ui_chat(text, system=None, chat=None, **options):
    messages = [
        {"id": role, "role": role, "parts": [{"type": "text", "text": content}]}
        for role, content in (("system", system), ("user", text))
        if content
    ]
    chat = chat or secrets.token_hex(4)
    return {"id": chat, "messages": messages, "trigger": "submit-message", **options}


def _read_ui_chat(response, get):
    chunks = [each for each in payloads(response.text.split("\n")) if each != "[DONE]"]
    text = "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")
    return Reply(chunks[0]["messageId"], text, chunks[-1].get("finishReason", chunks[-1]["type"]))


DIALECTS = {
    "generations": Dialect("/v1/generations", _chat, _read_generation),
    "completions": Dialect("/v1/completions", _completion, _read_choice),
    "chat": Dialect("/v1/chat/completions", _chat, _read_choice),
    "responses": Dialect("/v1/responses", _response, _read_response),
    "messages": Dialect("/v1/messages", _message, _read_message),
    "ui": Dialect("/v1/ui/chat", _ui_chat, _read_ui_chat),
}
SOCKETS = {
    "socket": SocketDialect("/v1/ws", "generate", _chat, _read_frames),
    "responses socket": SocketDialect(
        "/v1/responses", "response.create", _response, _read_response_events
    ),
}
