"""Finds out which server is behind a URL, and that it reads token ids as our tokenizer does."""

import re
from typing import Any

from tokenwire.errors import TokenwireError
from tokenwire_workers.loading.metadata import ModelMetadata
from tokenwire_workers.text.vocabulary import Vocabulary
from tokenwire_workers.upstream.http import EngineFailure, Http
from tokenwire_workers.upstream.llama_server import LlamaServer
from tokenwire_workers.upstream.server import Server
from tokenwire_workers.upstream.vllm import Vllm

_SAMPLE_SIZE = 512
# Names that only hold a place. Converters rename such tokens, or leave them without a text.
_PLACEHOLDER = re.compile("unused|reserved|pad|placeholder|dummy", re.IGNORECASE)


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


def sample_of(vocabulary: Vocabulary, metadata: ModelMetadata, template: str) -> dict[int, str]:
    """The ids that must agree, with their texts: words, and the tokens that frame a chat."""
    size = metadata.vocab_size
    ids = range(size - 1, 0, -max(1, size // _SAMPLE_SIZE))
    texts = {token: _text(vocabulary, token) for token in ids if not vocabulary.is_hidden(token)}
    # Servers tidy punctuation.
    words = {token: text for token, text in texts.items() if text.isalnum()}
    added = _added_tokens(vocabulary, metadata)
    first = metadata.tokenizer.bos_token_id
    framing = {token: text for token, text in added.items() if text in template or token == first}
    return words | framing | {token: _text(vocabulary, token) for token in sorted(metadata.eos_ids)}


def named_tokens(vocabulary: Vocabulary, metadata: ModelMetadata) -> dict[int, str]:
    """The added tokens that mean something, in a chat or not."""
    added = _added_tokens(vocabulary, metadata)
    return {token: text for token, text in added.items() if not _PLACEHOLDER.search(text)}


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


def _added_tokens(vocabulary: Vocabulary, metadata: ModelMetadata) -> dict[int, str]:
    """A tokenizer may have more than its model, and the server can't read those."""
    ids = sorted(metadata.tokenizer.added_tokens_decoder)
    return {token: _text(vocabulary, token) for token in ids if token < metadata.vocab_size}


def _text(vocabulary: Vocabulary, token: int) -> str:
    return "".join(vocabulary.own_bytes(token).decode(errors="replace").split())
