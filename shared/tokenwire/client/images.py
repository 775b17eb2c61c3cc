"""Puts pictures, given as paths or bytes, into a request."""

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Image = str | os.PathLike[str] | bytes


def with_images(request: dict[str, Any]) -> dict[str, Any]:
    """`images` join the last message, and a `prompt` that has them becomes the user's message."""
    request = dict(request)
    if images := request.pop("images", None):
        if isinstance(images, str | os.PathLike | bytes):
            images = [images]
        if isinstance(request.get("prompt"), str) and request.get("messages") is None:
            request["messages"] = [{"role": "user", "content": request.pop("prompt")}]
        if not request.get("messages"):
            raise ValueError("images: need messages, or a prompt that is text")
        *earlier, last = request["messages"]
        content = last.get("content") or []
        parts = [*map(_image_part, images), *([content] if isinstance(content, str) else content)]
        request["messages"] = [*earlier, {**last, "content": parts}]
    if isinstance(request.get("messages"), list | tuple):
        request["messages"] = list(map(_message, request["messages"]))
    return request


def _message(message: Any) -> Any:
    content = message.get("content") if isinstance(message, Mapping) else None
    if isinstance(content, str | bytes) or not isinstance(content, Sequence):
        return message
    return {**message, "content": list(map(_part, content))}


def _part(part: Any) -> Any:
    # A string is never taken for a path here: an end user may have written it.
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return _image_part(part) if isinstance(part, os.PathLike | bytes) else part


def _image_part(image: Image) -> dict[str, Any]:
    data = image if isinstance(image, bytes) else Path(image).read_bytes()
    # A gateway knows the format by the bytes.
    url = "data:image/*;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}
