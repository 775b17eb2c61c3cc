"""What a message holds: a sequence of typed parts. A new kind of part is added here."""

import hashlib
import mimetypes
import re
from base64 import b64decode
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Annotated, Any, ClassVar
from urllib.parse import unquote_to_bytes

from pydantic import PlainSerializer, PlainValidator, ValidationInfo
from pydantic_core import PydanticKnownError

from tokenwire.validation import FROM_A_CALLER

_DATA_URL = re.compile(r"data:([^,;]{0,200})([^,]{0,400}),", re.IGNORECASE)
TEXT_TYPE = re.compile(r"text/.*|.*[/+-](json|jsonl|ndjson|xml|yaml|toml|javascript|sql|sh)")
_CHARSET = re.compile(r"charset=(utf-16(?:[lb]e)?|iso-8859-1[35]?|iso-8859-[2-9]|windows-125[0-8])")


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True, kw_only=True)
class Attachment:
    """A part that a model may be unable to read, and where its caller put it."""

    within: str = field(default="", compare=False)  # if that isn't its message's `content`
    index: int = field(default=0, compare=False)
    earlier: bool = field(default=False, compare=False)  # than the message that it has joined


@dataclass(slots=True)
class Image(Attachment):
    """A picture. Its bytes are stored apart from the request, under its digest."""

    digest: str  # the SHA-256 of its file, in hex
    data: bytes | None = field(default=None, repr=False, compare=False)  # None once it is stored
    text: ClassVar[str] = ""


@dataclass(slots=True)
class Unread(Attachment):
    """What no model here can read. The gateway refuses it, or puts its `text` in its place."""

    what: str
    is_image: bool = False

    @property
    def text(self) -> str:
        return f"[Left out: {self.what}.]"


Part = Text | Image | Unread  # each has the `text` that stands for it in a prompt


def of_type(kind: object, noun: str = "a part") -> Unread:
    return Unread(f"{noun} of type {str(kind)[:40]!r}")


def _from_base64(data: str) -> bytes:
    """In either alphabet, padded or not. Other characters would be skipped, and garble a text."""
    data = "".join(data.split()).rstrip("=")
    return b64decode(data + "=" * (-len(data) % 4), b"-_", validate=True)


def type_of_file(source: str, media_type: str, name: str) -> str:
    """As its caller gives it, or else as its data URL or its name does."""
    url = _DATA_URL.match(source)
    media_type = (media_type or (url[1] if url else "")).partition(";")[0][:100].lower()
    if media_type in ("", "application/octet-stream"):
        return mimetypes.guess_type(name[-100:])[0] or media_type
    return media_type


def attached(source: Any, media_type: str = "", name: Any = None) -> Part:
    """A file from a data URL or from bare base64. Nothing is fetched."""
    source, name = (each if isinstance(each, str) else "" for each in (source, name))
    url = _DATA_URL.match(source)
    parameters = url[2].lower() if url else ";base64"
    media_type = type_of_file(source, media_type, name)
    is_text = bool(TEXT_TYPE.fullmatch(media_type))
    is_image = media_type.startswith("image/") and not is_text
    what = "an image" if is_image else f"a file of type {media_type or 'unknown'}"
    what += f" ({name[:100]})" if name else ""
    if not (is_text or is_image):
        return Unread(what)
    if not url and (not source or ":" in source[:32]):
        return Unread(f"{what} that was given by a URL or an id, and not as data", is_image)
    try:
        data = source[url.end() :] if url else source
        file = _from_base64(data) if parameters.endswith(";base64") else unquote_to_bytes(data)
    except ValueError:
        return Unread(f"{what} that is not valid base64", is_image)
    if is_image:
        return Image(hashlib.sha256(file).hexdigest(), file)
    charset = _CHARSET.search(parameters)
    text = file.decode(charset[1] if charset else "utf-8-sig", "replace")
    return Text(f"{name}\n{text}" if name else text)


def placed(parts: Sequence[Part], **place: Any) -> Sequence[Part]:
    """Sets fields of `Attachment` in those that have them."""
    return [replace(part, **place) if isinstance(part, Attachment) else part for part in parts]


def numbered(blocks: Iterable[Sequence[Part]]) -> list[Part]:
    """The parts that each of a caller's blocks amounts to, with that block's index."""
    return [part for index, parts in enumerate(blocks) for part in placed(parts, index=index)]


def _read_part(part: Any, from_a_caller: bool) -> Part:
    """A part of a chat message, or of a Response's input."""
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise ValueError("a part must be an object with a string as its type")
    match kind:
        case "text" | "input_text" | "output_text" | "refusal":
            if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
                raise ValueError("a text part needs a string as its text")
            return Text(text)
        case "image_url" | "input_image":
            url = part.get("image_url")
            return attached(url.get("url") if isinstance(url, dict) else url, "image/*")
        case "file" | "input_file":
            file = part["file"] if isinstance(part.get("file"), dict) else part
            source = file.get("file_data") or file.get("file_url")
            return attached(source, name=file.get("filename"))
        # A caller must not name an image by its digest: it could be another of the key's users'.
        case "stored_image" if not from_a_caller:
            return Image(part["digest"])
    if from_a_caller:
        return of_type(kind)
    raise ValueError(f"parts of type {kind[:40]!r} are not known")


def joined(parts: Iterable[Part], separator: str) -> tuple[Part, ...]:
    """Makes one part of each run of texts, so that equal contents are stored and hashed alike."""
    result: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is not Text:
            result += run
        elif text := separator.join([part.text for part in run]):
            result.append(Text(text))
    return tuple(result)


def _read(content: Any, info: ValidationInfo) -> tuple[Part, ...]:
    if isinstance(content, str):
        return (Text(content),) if content else ()
    if isinstance(content, list):
        from_a_caller = info.context == FROM_A_CALLER
        return joined(numbered([_read_part(part, from_a_caller)] for part in content), "\n")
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
    return {"type": "text", "text": part.text} if isinstance(part, Text) else asdict(part)


Content = Annotated[
    tuple[Part, ...],
    PlainValidator(_read, json_schema_input_type=str | list[dict[str, Any]]),
    PlainSerializer(stored),
]
