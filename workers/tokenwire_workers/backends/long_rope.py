"""LongRoPE for tokens that are not one whole sequence: a batch, or a prompt's first chunks."""

from typing import Any

import torch
from torch import nn

from tokenwire_workers.loading.config import rope_switch

Tensor = torch.Tensor


class LongRope(nn.Module):
    """Rotates each row as its own sequence's length asks, where the stock one picks for all."""

    def __init__(self, stock: nn.Module, switch: int) -> None:
        super().__init__()
        self.stock = stock
        self.switch = switch
        self.lengths = torch.zeros(1)  # of each row's sequence; set before a pass

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        # The stock module chooses its factors by the last position that it is shown.
        short = self.stock(x, position_ids.clamp(max=self.switch - 1))
        long = self.stock(x, nn.functional.pad(position_ids, (0, 1), value=self.switch))
        is_long = self.lengths[:, None] > self.switch
        return tuple(a[:, :-1].where(is_long, b) for a, b in zip(long, short, strict=True))


def install_long_rope(model: Any) -> LongRope | None:
    """None for a model that has no LongRoPE."""
    switch = rope_switch(model.config.get_text_config())
    if switch is None:
        return None
    decoder = model.get_decoder()
    rotary = decoder.rotary_emb = LongRope(decoder.rotary_emb, switch)
    return rotary
