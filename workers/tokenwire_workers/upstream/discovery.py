"""Finds out which server is behind a URL, and that it reads token ids as our tokenizer does."""

from collections.abc import Collection
from typing import Any

from tokenwire.errors import TokenwireError
from tokenwire_workers.text.vocabulary import Vocabulary
from tokenwire_workers.upstream.http import EngineFailure, Http
from tokenwire_workers.upstream.llama_server import LlamaServer
from tokenwire_workers.upstream.server import Server
from tokenwire_workers.upstream.vllm import Vllm

_SAMPLE_SIZE = 512


async def identify(
    http: Http, model: str | None, vocabulary: Vocabulary, vocab_size: int
) -> Server:
    """`model` is the one to ask the server for, if not its first."""
    listing: Any = await http.json("/v1/models")
    try:
        first = listing["data"][0]
        kind, served = first["owned_by"], first["id"]
    except (LookupError, TypeError):
        raise EngineFailure("is neither vLLM nor llama-server: it lists no model") from None
    if kind == "vllm":
        return Vllm(http, model or served)
    if kind != "llamacpp":
        raise EngineFailure(f"is neither vLLM nor llama-server: it calls itself {kind!r}")
    if model not in (None, served):
        raise EngineFailure(f"serves {served}, and not {model}")
    return LlamaServer(http, vocabulary, vocab_size)


def sample_of(vocabulary: Vocabulary, vocab_size: int, eos_ids: Collection[int]) -> dict[int, str]:
    """Ids from all over a vocabulary, with their texts. Only words: servers tidy punctuation."""
    ids = range(vocab_size - 1, 0, -max(1, vocab_size // _SAMPLE_SIZE))
    texts = {token: _text(vocabulary, token) for token in ids if not vocabulary.is_hidden(token)}
    words = {token: text for token, text in texts.items() if text.isalnum()}
    return words | {token: _text(vocabulary, token) for token in sorted(eos_ids)}


async def compare_tokenizers(server: Server, sample: dict[int, str]) -> None:
    """Only ids cross the wire, so it is their meaning that must agree, not how a text is split."""
    advice = "has another tokenizer than --model; name the model that it serves"
    try:
        theirs = await server.detokenize(list(sample))
    except (EngineFailure, TokenwireError) as failure:
        await server.describe()  # raises if the ids were not the cause
        raise EngineFailure(f"{advice} (it can't read that one's ids: {failure})") from None
    theirs = "".join(theirs.split())
    for token, ours in sample.items():
        if not theirs.startswith(ours):
            raise EngineFailure(f"{advice} (it doesn't read id {token} as {ours!r})")
        theirs = theirs.removeprefix(ours)


def _text(vocabulary: Vocabulary, token: int) -> str:
    return "".join(vocabulary.own_bytes(token).decode(errors="replace").split())
