"""Puts images' features in the place of their placeholders, in a step of packed tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tokenwire_workers.backends.kv_cache import Cache, Tensor
from tokenwire_workers.batch import PAGE, Chunk, PlacedImage
from tokenwire_workers.kernels.cpu.attention import AttentionParams


@contextmanager
def showing_images(model: Any, chunks: Sequence[Chunk]) -> Iterator[None]:
    """Edits what the stock model hands its decoder, since it would accept only whole images."""
    rows, features = [], []
    for origin, chunk, image in _shown(chunks):
        places = torch.tensor(image.tokens.rows) + image.start
        inside = (places >= chunk.start) & (places < chunk.end)
        rows.append(origin + places[inside])
        features.append(image.features[inside])

    def edit(decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if (embeddings := kwargs.get("inputs_embeds")) is None:
            embeddings = decoder.get_input_embeddings()(kwargs["input_ids"])
        at = torch.cat(rows).to(embeddings.device)
        first, *deeper = torch.cat(features).to(embeddings).split(embeddings.shape[-1], dim=1)
        edits = {"input_ids": None, "inputs_embeds": embeddings.index_copy(1, at, first[None])}
        if deeper:  # Qwen3-VL adds these to its first layers
            mask = torch.zeros_like(embeddings[..., 0], dtype=torch.bool).index_fill(1, at, True)
            edits |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}
        if any(image.tokens.columns for _, _, image in _shown(chunks)):
            positions = torch.cat([_three_axes(chunk) for chunk in chunks], dim=1)
            edits["position_ids"] = positions[:, None].to(embeddings.device)
        return args, kwargs | edits

    with model.get_decoder().register_forward_pre_hook(edit, with_kwargs=True):
        yield


def attend_both_ways(
    chunks: Sequence[Chunk],
    cache: Cache,
    layer: int,
    q: Tensor,
    params: AttentionParams,
    out: Tensor,
) -> None:
    """Attend again for the rows that also see the rest of their image, which no chunk splits."""
    for origin, chunk, image in _shown(chunks):
        if not image.tokens.both_ways:
            continue
        start = max(chunk.start, image.start + image.tokens.rows[0])
        first_page = max(0, start - params.window + 1) // PAGE
        seen = torch.arange(first_page * PAGE, image.end, device=q.device)
        gathered = cache.gather(layer, chunk, range(first_page, (image.end - 1) // PAGE + 1))
        # A quantised model may compute in another type than the CPU's cache holds.
        keys, values = (t[: len(seen)].transpose(0, 1).to(q) for t in gathered)
        mask = seen > torch.arange(start, image.end, device=q.device)[:, None] - params.window
        rows = slice(origin + start, origin + image.end)
        out[rows] = torch.nn.functional.scaled_dot_product_attention(
            q[rows].transpose(0, 1), keys, values, mask, scale=params.scale, enable_gqa=True
        ).transpose(0, 1)


def _shown(chunks: Sequence[Chunk]) -> Iterator[tuple[int, Chunk, PlacedImage]]:
    """Each image of a step, with what to add to a place in its sequence to get the step's row."""
    row = 0
    for chunk in chunks:
        yield from ((row - chunk.start, chunk, image) for image in chunk.shown)
        row += len(chunk.tokens)


def _three_axes(chunk: Chunk) -> Tensor:
    """Qwen's positions: time, row and column. Text has the same on each axis."""
    places = torch.arange(chunk.start, chunk.end)
    positions = torch.tensor(chunk.rotary_span).repeat(3, 1)
    for image in chunk.shown:
        inside, columns = (places >= image.start) & (places < image.end), image.tokens.columns
        cell = places[inside] - image.start
        positions[:, inside] += torch.stack([0 * cell, cell // columns, cell % columns]) - cell
        positions[:, places >= image.end] += image.tokens.shift
    return positions
