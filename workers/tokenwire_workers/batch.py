"""A step's plain types: the chunks that go in, their flat layout, the tokens that come out."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE = 32  # tokens in a page of the KV cache

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]  # over the vocabulary: true for each token that is banned


class ImageTokens(NamedTuple):
    """What stands for an image in a prompt: placeholders, and the markers around them."""

    ids: list[int]
    rows: list[int]  # which of the ids are placeholders, each for a row of the image's features
    columns: int = 0  # of its grid, if its positions have three axes
    both_ways: bool = False  # in windowed layers, its placeholders attend to later ones too

    @property
    def shift(self) -> int:
        """What it adds to the positions after it. A grid takes as many as its longer side."""
        count = len(self.rows)
        return max(self.columns, count // self.columns) - count if self.columns else 0


@dataclass(eq=False, slots=True)
class PlacedImage:
    """An image in one sequence."""

    digest: str
    start: int  # of its ids
    tokens: ImageTokens
    features: Any = None  # a tensor, from when the tower has made it until it has been computed

    @property
    def end(self) -> int:
        """Just after its last placeholder."""
        return self.start + self.tokens.rows[-1] + 1


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, all of whose earlier tokens have been computed."""

    key: Hashable
    tokens: list[int]
    start: int
    pages: list[int]
    num_logits: int  # how many of the last tokens need their logits
    length: int = 0  # of the whole sequence, if it goes on after this chunk
    images: tuple[PlacedImage, ...] = ()  # all of its sequence's

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def shown(self) -> list[PlacedImage]:
        """The images of which it holds a part."""
        return [image for image in self.images if image.start < self.end and image.end > self.start]

    @property
    def rotary_span(self) -> range:
        """Its positions as the model is given them, up to its first image."""
        shift = sum(image.tokens.shift for image in self.images if image.end <= self.start)
        return range(self.start + shift, self.end + shift)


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
    rotary: Indices  # the positions that the model is given, which an earlier image may shift
    logit_rows: Indices  # the rows that need logits
    blocks: Indices  # [blocks, 3]: first row, rows, and where its sequence starts in `pages`
    pages: Indices


def lay_out(chunks: list[Chunk], block_tokens: int) -> Layout:
    """A block is up to `block_tokens` consecutive rows of one chunk."""
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    lengths: list[int] = []
    rotary: list[int] = []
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
        rotary += chunk.rotary_span
        logit_rows += range(end - chunk.num_logits, end)
        for row in range(first, end, block_tokens):
            blocks.append((row, min(block_tokens, end - row), len(pages)))
        pages += chunk.pages
    columns = (tokens, positions, slots, lengths, rotary, logit_rows, blocks, pages)
    return Layout(*(np.array(column, np.int64) for column in columns))
