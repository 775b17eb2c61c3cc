"""A step's chunks, packed into the flat arrays that the attention kernels read."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenwire_workers.backends.interface import PAGE, Chunk

Indices = NDArray[np.int64]


class Layout(NamedTuple):
    tokens: Indices  # a row for each
    positions: Indices
    slots: Indices  # where each row goes in the cache: page * PAGE + place
    wanted: Indices  # the rows that need logits
    blocks: Indices  # [blocks, 3]: first row, rows, and where its sequence starts in `pages`
    pages: Indices


def lay_out(chunks: list[Chunk], block_tokens: int) -> Layout:
    """A block is up to `block_tokens` consecutive rows of one chunk."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    wanted: list[int] = []
    blocks: list[tuple[int, int, int]] = []
    pages: list[int] = []
    for chunk in chunks:
        first, span = len(tokens), range(chunk.start, chunk.end)
        tokens += chunk.tokens
        end = len(tokens)
        positions += span
        slots += [chunk.pages[position // PAGE] * PAGE + position % PAGE for position in span]
        wanted += range(end - chunk.wanted, end)
        for row in range(first, end, block_tokens):
            blocks.append((row, min(block_tokens, end - row), len(pages)))
        pages += chunk.pages
    columns = (tokens, positions, slots, wanted, blocks, pages)
    return Layout(*(np.array(column, np.int64) for column in columns))
