"""The recurrence of gated delta nets and of Mamba 2 on CUDA: one launch for the whole batch."""

import torch
import triton
import triton.language as tl

_COLUMNS = 16  # of a head's state, which one warp keeps in its registers for a whole chunk


@triton.jit(do_not_specialize=["spans"])  # type: ignore[untyped-decorator]
def _scan(
    spans: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    corrects: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    depth: tl.constexpr,
    width: tl.constexpr,
    tile_depth: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    span, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    first_row, tokens = tl.load(span), tl.load(span + 1)
    if tokens == 0:  # it pads a CUDA graph's shape
        return
    lane = tl.arange(0, tile_depth)[:, None]
    column = tl.program_id(2) * tile_width + tl.arange(0, tile_width)
    cells = states + (head * depth + lane) * width + column[None, :]
    state = tl.load(cells + tl.load(span + 2) * heads * depth * width, lane < depth, 0.0)
    for row in range(first_row, first_row + tokens):
        at, key_at = row * heads + head, (row * key_heads + head // (heads // key_heads)) * depth
        query = tl.load(q + key_at + lane, lane < depth, 0.0)
        key = tl.load(k + key_at + lane, lane < depth, 0.0)
        update = tl.load(v + at * width + column)
        state *= tl.load(decays + at)
        if corrects:
            update -= tl.sum(state * key, 0)
        state += key * (update * tl.load(rates + at))[None, :]
        tl.store(out + at * width + column, tl.sum(state * query, 0))
    tl.store(cells + tl.load(span + 3) * heads * depth * width, state, lane < depth)


def scan(
    spans: torch.Tensor,
    inputs: list[torch.Tensor],
    corrects: bool,
    states: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """See `Recurrence._scan`."""
    (_, heads, width), (_, key_heads, depth) = out.shape, inputs[0].shape
    with torch.cuda.device_of(out):
        _scan[len(spans), heads, width // _COLUMNS](
            *(spans, *inputs, states, out, corrects, heads, key_heads, depth, width),
            tile_depth=triton.next_power_of_2(depth),
            tile_width=_COLUMNS,
            num_warps=1,
        )
