"""What each of a tokenizer's tokens reads as."""

import re
from collections.abc import Collection
from functools import lru_cache, partial
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from tokenwire_workers.text.lineage import digest

_REPLACEMENT = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_LATER_BYTES = re.escape("".join(bytes_to_unicode()[byte] for byte in range(0x80, 0xC0)))
_CHARACTER_REST = re.compile(f"[{_LATER_BYTES}]{{1,3}}|<0x[89ABab].>")


class Vocabulary:
    """The bytes that each token adds to a text."""

    def __init__(self, tokenizer: Any, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            self._decode = partial(backend.decode, skip_special_tokens=False)
        else:
            self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._has_own_spaces = type(backend and backend.decoder).__name__ == "ByteLevel"
        special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = special | set(tokenizer.all_special_ids) | set(eos_ids)
        ids_by_name = tokenizer.get_vocab()
        self._size = max(ids_by_name.values()) + 1
        self.digest = digest(ids_by_name)
        # The tokens with no text, as they are spelt: those that end a reply, and the others.
        spelt = {token: self._decode([token]) for token in self._hidden if token < self._size}
        self.ends: dict[int, str] = {id: text for id, text in spelt.items() if id in eos_ids}
        self.special: dict[int, str] = {id: text for id, text in spelt.items() if id not in eos_ids}
        self._alone = lru_cache(2**16)(self._decode_alone)
        self.own_bytes = lru_cache(2**16)(self._own_bytes)
        # An ordinary token, to stand before one whose real predecessor is unknown.
        self.neutral_id: int = tokenizer.encode("a", add_special_tokens=False)[-1]
        # The tokens that go on with a character, and begin no other.
        rests = (id for name, id in ids_by_name.items() if _CHARACTER_REST.fullmatch(name))
        self.character_rests = {id: self.own_bytes(id) for id in rests if self.is_fragment(id)}

    def is_hidden(self, token: int) -> bool:
        """Special tokens, and ids that only pad the model's vocabulary, have no text."""
        return token in self._hidden or token >= self._size

    def is_fragment(self, token: int) -> bool:
        return isinstance(self._alone(token), bytes)

    def piece(self, token: int, previous: int | None) -> bytes:
        """Spaces between words depend on the `previous` token, which must be no fragment."""
        alone = self._alone(token)
        if isinstance(alone, bytes):
            return alone
        if previous is None or self._has_own_spaces:
            return alone.encode()
        together: str = self._decode([previous, token])
        return together[len(self._alone(previous)) :].encode()

    def _own_bytes(self, token: int) -> bytes:
        return self.piece(token, self.neutral_id) if token < self._size else b""

    def _decode_alone(self, token: int) -> str | bytes:
        """A token's text, or its raw bytes if it holds part of a character."""
        text: str = self._decode([token])
        if _REPLACEMENT in text:
            name = self._tokenizer.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text
