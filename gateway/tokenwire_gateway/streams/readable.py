"""The rule for what a model can't read, which every route's requests pass through.

Clients send their whole history on each turn, so to refuse a part of it would end the chat. Such a
part becomes a note in the prompt, and is refused only in the user's newest message.
"""

from collections.abc import Sequence

from tokenwire import limits
from tokenwire.content import Attachment, Image, Part, Text, Unread, joined
from tokenwire.errors import TokenwireError, invalid
from tokenwire.request import Message, Request
from tokenwire_gateway.access.calls import current_call
from tokenwire_gateway.streams.pictures import fault_of

NO_IMAGES = "does not support image input."


async def readable(requests: Sequence[Request], model: str, sees: bool) -> Sequence[Request]:
    """With only text and, for a model that `sees`, sound images. They have the same messages."""
    messages = list(requests[0].messages or ())
    if all(isinstance(part, Text) for message in messages for part in message.parts):
        return requests
    newest = _newest(messages[:-1] if requests[0].continue_final_message else messages)
    images = notes = 0
    for number, message in reversed(list(enumerate(messages))):
        parts: list[Part] = []
        for part in reversed(message.parts):
            if isinstance(part, Image) and images == limits.IMAGES:
                part = Unread(f"an image before the last {limits.IMAGES}")
            elif isinstance(part, Attachment):
                given, part = part, await _as_read(part, message, sees)
                if isinstance(part, Unread) and number == newest and not given.earlier:
                    place = f"{given.within or f'messages.{number}.content'}.{given.index}"
                    raise _refusal(part, place, requests[0].model or model, sees)
            images += isinstance(part, Image)
            notes += isinstance(part, Unread)
            parts.append(Text(part.text) if isinstance(part, Unread) else part)
        if (read := joined(reversed(parts), "\n")) != message.parts:
            messages[number] = message.model_copy(update={"parts": read})
    if notes and (call := current_call.get()):
        call.left_out = notes
    return [request.model_copy(update={"messages": messages}) for request in requests]


def _newest(messages: Sequence[Message]) -> int | None:
    """The index of the user's last message, unless the model has answered it."""
    for number, message in reversed(list(enumerate(messages))):
        if message.role not in ("system", "developer"):
            return number if message.role == "user" else None
    return None


async def _as_read(part: Image | Unread, message: Message, sees: bool) -> Image | Unread:
    if isinstance(part, Unread):
        return part
    if not sees:
        return Unread("an image, which this model can't see", is_image=True)
    if message.role not in ("user", "tool"):  # chat templates refuse or drop it
        return Unread("an image")
    return Unread(fault) if (fault := await fault_of(part)) else part


def _refusal(part: Unread, place: str, model: str, sees: bool) -> TokenwireError:
    if part.is_image and not sees:
        return invalid(f"{place}: {model} {NO_IMAGES}", place)
    return invalid(f"{place}: {model} can't read {part.what}", place)
