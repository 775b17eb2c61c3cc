"""A step's plain types: the chunks that go in, their flat layout, the tokens that come out."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

PAGE = 32  # tokens in a page of the KV cache

Array = TypeVar("Array")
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
    recent: dict[int, int] = field(default_factory=dict)  # of the second pool, by place in `pages`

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


class Columns(NamedTuple, Generic[Array]):
    """A step's chunks, packed into the flat arrays that the attention kernels read."""

    tokens: Array  # a row for each
    positions: Array
    slots: Array  # where each row goes in the cache: page * PAGE + offset
    lengths: Array  # of each row's whole sequence
    rotary: Array  # the positions that the model is given, which an earlier image may shift
    logit_rows: Array  # the rows that need logits
    blocks: Array  # [blocks, 3]: first row, rows, and where its sequence starts in `pages`
    # The next three are empty without a second pool. Its page 0 stands for none, and for padding.
    recent_slots: Array
    recent_blocks: Array
    spans: Array  # [chunks, 4]: first row, rows, and the pages of its states before and after
    pages: Array

    @classmethod
    def over(cls, flat: Any, sizes: list[int]) -> "Columns[Any]":
        """Views of a tensor that holds one column after another."""
        *columns, blocks, recent_slots, recent_blocks, spans, pages = flat.split(sizes)
        recent = (recent_slots, recent_blocks.view(-1, 3), spans.view(-1, 4))
        return cls._make([*columns, blocks.view(-1, 3), *recent, pages])

    def in_second_pool(self) -> "Columns[Array]":
        return self._replace(slots=self.recent_slots, blocks=self.recent_blocks)


Layout = Columns[Indices]
_NO_RECENT = [np.zeros(shape, np.int64) for shape in (0, (0, 3), (0, 4))]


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
    columns = (tokens, positions, slots, lengths, rotary, logit_rows, blocks)
    arrays = [np.array(column, np.int64) for column in columns]
    layout: Layout = Layout._make([*arrays, *_NO_RECENT, np.array(pages, np.int64)])
    return _add_recent(layout, chunks) if chunks[0].recent else layout


def _add_recent(layout: Layout, chunks: list[Chunk]) -> Layout:
    """The second pool's tables follow the first's, so the kernels read them in the same way."""
    tables, spans, row, table_start = np.zeros_like(layout.pages), [], 0, 0
    for chunk in chunks:
        table = tables[table_start:]
        table[list(chunk.recent)] = [page + 1 for page in chunk.recent.values()]
        before = table[(chunk.start - 1) // PAGE] if chunk.start else 0
        spans.append((row, len(chunk.tokens), before, table[(chunk.end - 1) // PAGE]))
        row, table_start = row + len(chunk.tokens), table_start + len(chunk.pages)
    places = layout.blocks[:, 2].repeat(layout.blocks[:, 1]) + layout.positions // PAGE
    return layout._replace(
        recent_slots=tables[places] * PAGE + layout.positions % PAGE,
        recent_blocks=layout.blocks + np.array([0, 0, len(tables)]),
        spans=np.array(spans, np.int64),
        pages=np.concatenate((layout.pages, tables)),
    )
