"""Turns a piece's inputs into rows of tokens as the library would, but cuts none in silence."""

import copy
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenwire import pieces
from tokenwire.errors import TokenwireError, invalid
from tokenwire.pieces import Piece
from tokenwire.settings import WorkerSettings

_AT_ONCE = 32  # inputs, so that a call with too many tokens is refused before all are read
_SMALL_CHARACTERS = 2**14
_PROMPT_NAMES = {"query": ["query"], "document": ["document", "passage", "corpus"]}


class Row(NamedTuple):
    """One input."""

    tokens: dict[str, list[int]]  # ids, mask and types
    shared: tuple[tuple[str, Any], ...]  # what is said once for a whole pass

    @property
    def length(self) -> int:
        return len(self.tokens["input_ids"])


class Reader:
    """Runs on the tasks' threads, while the batcher computes."""

    def __init__(self, model: Any, settings: WorkerSettings) -> None:
        self._model, self._truncation = model, settings.truncation
        self._tokenizer = model.tokenizer
        self.context: int = min(model.max_seq_length, settings.max_context or model.max_seq_length)
        # A tokenizer's options are its state, so it serves one thread at a time. Large pieces have
        # their own, and keep no query waiting.
        second = copy.copy(model[0])
        second.processor = copy.deepcopy(second.processor)
        self._small, self._large = (model[0], threading.Lock()), (second, threading.Lock())

    def read(self, piece: Piece) -> list[Row]:
        field = "input" if piece.query is None else "documents"
        limit = getattr(self._model[0], f"{piece.input_type}_length", None) or self.context
        limit = min(limit, self.context)
        rows: list[Row] = []
        for start in range(0, len(piece.inputs), _AT_ONCE):
            texts = piece.inputs[start : start + _AT_ONCE]
            for text, row in zip(texts, self._tokenize(piece, texts), strict=True):
                if row.length <= limit:
                    rows.append(row)
                elif (piece.truncation or self._truncation) == "auto":
                    rows += self._tokenize(piece, [text], limit)
                else:
                    raise _too_long(f"{field}.{len(rows)}", piece, row.length, limit)
            if sum(row.length for row in rows) > pieces.TOKENS:
                message = f"{field}: a call may have at most {pieces.TOKENS} tokens in all"
                raise invalid(f"{message}, and its first {len(rows)} have more", field)
        return rows

    def pad(self, rows: list[Row]) -> dict[str, NDArray[np.int64]]:
        # On the right whatever the tokenizer prefers, so that positions don't depend on the
        # batch. Only a reranker that reads its last position's logits needs the left.
        on_left, width = "logits_to_keep" in dict(rows[0].shared), max(row.length for row in rows)
        padded = {name: np.zeros((len(rows), width), np.int64) for name in rows[0].tokens}
        padded["input_ids"] += self._tokenizer.pad_token_id or 0
        for index, row in enumerate(rows):
            start = width - row.length if on_left else 0
            for name, values in row.tokens.items():
                padded[name][index, start : start + row.length] = values
        return padded

    def _tokenize(self, piece: Piece, texts: list[str], limit: int | None = None) -> list[Row]:
        inputs = texts if piece.query is None else [(piece.query, text) for text in texts]
        size = sum(map(len, texts)) + len(texts) * len(piece.query or "")
        module, lock = self._large if size > _SMALL_CHARACTERS else self._small
        cut = {"truncation": "longest_first" if limit else False, "max_length": limit}
        text = {"padding": False, "verbose": False, **cut}  # or it warns of what `read` refuses
        options = {"text": text, "common": {"return_tensors": None}}
        with lock:
            features = module.preprocess(
                inputs, self._prompt(piece), processing_kwargs=options, task=piece.input_type
            )
        lists = {name: value for name, value in features.items() if isinstance(value, list)}
        shared = [(name, value) for name, value in features.items() if name not in lists]
        return [
            Row(dict(zip(lists, values, strict=True)), (*shared, ("task", piece.input_type)))
            for values in zip(*lists.values(), strict=True)
        ]

    def _prompt(self, piece: Piece) -> str | None:
        """As the library chooses, but the empty `document` that it adds hides no `passage`."""
        names = _PROMPT_NAMES.get(piece.input_type or "", [self._model.default_prompt_name])
        prompts = self._model.prompts
        return max((prompts[name] for name in names if name in prompts), key=bool, default=None)


def _too_long(param: str, piece: Piece, length: int, limit: int) -> TokenwireError:
    has = f"has {length} tokens" + ("" if piece.query is None else " with the query")
    message = f'{param}: {has}, and the limit is {limit}; shorten it, or send "truncation": "auto"'
    return TokenwireError("context_length_exceeded", message, param=param)
