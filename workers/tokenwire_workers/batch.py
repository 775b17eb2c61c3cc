"""A step's plain types: the chunks that go in, their flat layout, the tokens that come out."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE = 32  # tokens in a page of the KV cache

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]  # over the vocabulary: true for each token that is banned


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, all of whose earlier tokens have been computed."""

    key: Hashable
    tokens: list[int]
    start: int
    pages: list[int]
    num_logits: int  # how many of the last tokens need their logits
    length: int = 0  # of the whole sequence, if it goes on after this chunk

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class SampledToken:
    token_id: int | None  # None if the logits allowed no token
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


class Layout(NamedTuple):
    """A step's chunks, packed into the flat arrays that the attention kernels read."""

    tokens: Indices  # a row for each
    positions: Indices
    slots: Indices  # where each row goes in the cache: page * PAGE + offset
    lengths: Indices  # of each row's whole sequence
    logit_rows: Indices  # the rows that need logits
    blocks: Indices  # [blocks, 3]: first row, rows, and where its sequence starts in `pages`
    pages: Indices


def lay_out(chunks: list[Chunk], block_tokens: int) -> Layout:
    """A block is up to `block_tokens` consecutive rows of one chunk."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    lengths: list[int] = []
    logit_rows: list[int] = []
    blocks: list[tuple[int, int, int]] = []
    pages: list[int] = []
    for chunk in chunks:
        first, span = len(tokens), range(chunk.start, chunk.end)
        tokens += chunk.tokens
        end = len(tokens)
        positions += span
        slots += [chunk.pages[position // PAGE] * PAGE + position % PAGE for position in span]
        lengths += [max(chunk.length, chunk.end)] * len(span)
        logit_rows += range(end - chunk.num_logits, end)
        for row in range(first, end, block_tokens):
            blocks.append((row, min(block_tokens, end - row), len(pages)))
        pages += chunk.pages
    columns = (tokens, positions, slots, lengths, logit_rows, blocks, pages)
    return Layout(*(np.array(column, np.int64) for column in columns))
