"""The shorter conversations that `truncation: "auto"` chooses among."""

from itertools import accumulate, takewhile

from tokenwire.content import Image
from tokenwire.request import Message

_TEMPLATE_SHARE = 16  # characters that stand for what a template adds to a message
_IMAGE_SHARE = 3000  # and for an image, whose tokens are known only once it is decoded


def cuts(messages: list[Message], step: int) -> list[int]:
    """Where the kept part may begin, oldest first, about `step` characters apart.

    All but those in the last turn depend only on what comes before them. So a conversation that
    grows keeps its cut, and its cached prefix, for many turns.
    """
    offsets = [0, *accumulate(map(_size, messages))]
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    if not users:
        return []
    rounds = [i for i in range(users[-1], len(messages)) if messages[i].role == "assistant"]
    found, last = [], offsets[users[0]]
    for index in users[1:] + rounds[1:]:
        if offsets[index] - last >= step or index in (users[-1], *rounds[-1:]):
            found.append(index)
            last = offsets[index]
    return found


def kept(messages: list[Message], cut: int) -> list[Message]:
    """The leading system messages and the user's last always stay."""
    if not cut:
        return messages
    system = takewhile(lambda message: message.role in ("system", "developer"), messages)
    last_user = max(index for index, message in enumerate(messages) if message.role == "user")
    return [*system, *messages[last_user : min(cut, last_user + 1)], *messages[cut:]]


def _size(message: Message) -> int:
    arguments = sum(len(str(call.function.arguments)) for call in message.tool_calls or ())
    images = sum(isinstance(part, Image) for part in message.parts)
    return _TEMPLATE_SHARE + len(message.content) + arguments + images * _IMAGE_SHARE
