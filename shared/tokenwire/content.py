"""What a message holds: a sequence of typed parts. A new kind of part is added here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, ClassVar

from pydantic import PlainSerializer, PlainValidator
from pydantic_core import PydanticKnownError


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Image:
    """A picture. Its bytes are stored apart from the request, under its digest."""

    digest: str  # the SHA-256 of its file, in hex
    data: bytes | None = field(default=None, repr=False, compare=False)  # None once it is stored
    text: ClassVar[str] = ""


Part = Text | Image  # the union of all kinds. Each has the `text` that stands for it in a prompt


def _text_in(name: str) -> Callable[[dict[str, Any]], Part]:
    def read(part: dict[str, Any]) -> Part:
        if not isinstance(text := part.get(name), str):
            raise ValueError("a text part needs a string as its text")
        return Text(text)

    return read


# By a part's `type` in a chat message, in a Response's input, or in a stored request.
_READERS = dict.fromkeys(("text", "input_text", "output_text"), _text_in("text"))
_READERS["refusal"] = _text_in("refusal")
_READERS["stored_image"] = lambda part: Image(part["digest"])


def _read_part(part: Any) -> Part:
    kind = str(part.get("type") if isinstance(part, dict) else None)
    if kind not in _READERS:
        what = "images are not supported: " if "image" in kind else ""
        raise ValueError(f"{what}only text parts are supported, got type {kind[:40]!r}")
    return _READERS[kind](part)


def joined(parts: Iterable[Part], separator: str) -> tuple[Part, ...]:
    """Makes one part of each run of texts, so that equal contents are stored and hashed alike."""
    result: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is not Text:
            result += run
        elif text := separator.join([part.text for part in run]):
            result.append(Text(text))
    return tuple(result)


def _read(content: Any) -> tuple[Part, ...]:
    if isinstance(content, str):
        return (Text(content),) if content else ()
    if isinstance(content, list):
        return joined(map(_read_part, content), "\n")
    if isinstance(content, tuple):  # no JSON: a dialect has joined these
        return content
    raise PydanticKnownError("string_type")


def stored(parts: tuple[Part, ...]) -> Any:
    """Text alone is stored as a string, which a call's digest depends on."""
    if len(parts) == 1 and isinstance(parts[0], Text):
        return parts[0].text
    return list(map(_stored_part, parts)) or ""


def _stored_part(part: Part) -> dict[str, str]:
    if isinstance(part, Image):
        return {"type": "stored_image", "digest": part.digest}
    return {"type": "text", "text": part.text}


Content = Annotated[
    tuple[Part, ...],
    PlainValidator(_read, json_schema_input_type=str | list[dict[str, Any]]),
    PlainSerializer(stored),
]
