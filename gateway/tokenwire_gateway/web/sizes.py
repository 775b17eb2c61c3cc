"""The size of a body or a frame, in which images and other binary files have room of their own."""

from itertools import islice
from typing import Any

from tokenwire import limits
from tokenwire.content import TEXT_TYPE, type_of_file
from tokenwire.errors import TokenwireError

# The fields that lead to a file in any dialect, and those that hold its data.
_PATH = ("content", "parts", "output", "value", "source", "image_url", "file", "input_audio")
_URLS = ("url", "image_url", "file_data", "audio_url")
_TYPES = ("media_type", "mediaType", "mimeType", "format")


def too_large(size: int) -> TokenwireError:
    most = f"{limits.MESSAGE_BYTES} bytes, or {limits.REQUEST_BYTES} bytes with its images"
    return TokenwireError("too_large", f"a request may have at most {most}, got {size}")


def check_size(request: dict[str, Any], size: int) -> None:
    if size > limits.MESSAGE_BYTES and size - _file_bytes(request) > limits.MESSAGE_BYTES:
        raise too_large(size)


def _file_bytes(request: dict[str, Any]) -> int:
    found, total = [request.get("messages"), request.get("input")], 0
    for value in islice(found, limits.JSON_VALUES):  # the list grows meanwhile
        if isinstance(value, list):
            found += value
        elif isinstance(value, dict):
            found += [value[name] for name in _PATH if name in value]
            total += sum(len(data) for name, data in value.items() if _is_file(value, name))
    return total


def _is_file(part: dict[str, Any], name: str) -> bool:
    if name not in (*_URLS, "data") or not isinstance(data := part[name], str):
        return False
    # Data of no stated type is a tool's own JSON, or a text document.
    stated = next((str(part[each]) for each in _TYPES if part.get(each)), "")
    media_type = type_of_file(data, stated, str(part.get("filename")))
    return bool(stated or name in _URLS) and not TEXT_TYPE.fullmatch(media_type)
