"""A model's tokens as llguidance sees them."""

from collections.abc import Collection
from typing import Any

import llguidance.hf
from llguidance import LLTokenizer, TokenizerWrapper

# Text that is forced is tokenized again at each of its tokens, with the GIL held.
_GREEDY_FROM = 8192  # bytes


def build_trie(tokenizer: Any, size: int, eos_ids: Collection[int]) -> LLTokenizer:
    """Raises `ValueError` for a kind of tokenizer that llguidance can't read."""
    ends = sorted(eos_ids)
    own = llguidance.hf.from_tokenizer(tokenizer, size, ends, slices=[])
    return LLTokenizer(TokenizerWrapper(_Verbatim(own)), eos_token=ends)


class _Verbatim:
    """Tokenizes the text that a grammar forces, and keeps every byte of it.

    The model's own tokenizer would read `<|im_end|>` as that token, and may compose accents.
    """

    bos_token_id = None

    def __init__(self, own: LLTokenizer) -> None:
        self._own = own
        ids = range(own.vocab_size)
        self.eos_token_id = own.eos_token
        self.tokens = [own.decode_bytes([id]) for id in ids]
        # An id that has no token reads as its number.
        unused = (id for id in ids if self.tokens[id] == b"<[%d]>" % id)
        self._special = {*filter(own.is_special_token, ids), *unused, *own.eos_tokens}
        self.special_token_ids = sorted(self._special)

    def __call__(self, text: bytes) -> list[int]:
        if len(text) < _GREEDY_FROM:
            ids = self._own.tokenize_bytes(text)
            if self._special.isdisjoint(ids) and self._own.decode_bytes(ids) == text:
                return ids
        # Only the first few tokens are ever used, so the rest of a long text is left out.
        return self._own.greedy_tokenize(text[:_GREEDY_FROM].decode(errors="ignore"))
