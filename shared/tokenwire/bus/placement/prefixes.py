"""Hints at which worker holds a request's prefix in its cache. A gateway has no tokenizer."""

import hashlib
from itertools import pairwise

from pydantic_core import to_json

from tokenwire.content import stored
from tokenwire.request import Request

_BLOCK_CHARACTERS, _BLOCK_TOKENS = 128, 32  # about a page of the KV cache
_LINKS = 24  # how far back from its end a prompt is looked up
_OPENING = 1024  # the characters or tokens of a prompt that stand for its conversation


def hints(request: Request, salt: str) -> list[str]:
    """That of its chat, or "-"; then a hash of each of its last prefixes, the longest first."""
    named = request.chat or request.prompt_cache_key
    chain, links = hashlib.sha256(to_json([salt, request.tools])), []
    for piece in _pieces(request):
        chain.update(piece)
        links.append(chain.hexdigest()[:20])
    chat = hashlib.sha256(to_json([salt, named])).hexdigest()[:20] if named else "-"
    return [chat, *reversed(links[-_LINKS:])]


def conversation_of(request: Request) -> bytes:
    """What all the turns of a conversation have in common, and few other requests."""
    if named := request.chat or request.prompt_cache_key:
        return to_json(named)
    first = next((each for each in request.messages or () if each.role == "user"), None)
    return to_json(stored(first.parts)) if first else _encode((request.prompt or "")[:_OPENING])


def _pieces(request: Request) -> list[bytes]:
    if request.messages:
        return [to_json([message.role, stored(message.parts)]) for message in request.messages]
    prompt = request.prompt or ""
    size = _BLOCK_CHARACTERS if isinstance(prompt, str) else _BLOCK_TOKENS
    ends = range(size, len(prompt) + 1, size)[-_LINKS:]
    return [_encode(prompt[start:end]) for start, end in pairwise([0, *ends])]


def _encode(part: str | list[int]) -> bytes:
    """The parts of a prompt add up to the same bytes wherever it is cut."""
    return part.encode(errors="replace") if isinstance(part, str) else to_json(part)[1:-1] + b","
