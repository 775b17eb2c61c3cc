"""The stock model's logits for a few tokens, which a back end must match before it is used."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.loading.config import stated_context
from tokenwire_workers.loading.hardware import Hardware

PROBE_PAGES = 6
PROBE_WINDOW = 20  # in place of the model's, since a whole one would take long to compute
# They cross a page and the window, and on a GPU the kernel's tile of up to 128 keys.
_CPU_TOKENS, _GPU_TOKENS = PAGE + 12, 5 * PAGE
_COMPARED = 15  # of the last tokens
_TOLERANCE, _MOST_TOLERANCE = 1e-3, 0.15
_ROUNDINGS = 3  # in 16 bits, this many times what rounding does to the stock model
_WORST_ROW = 5  # times the tolerance, which is the median row's


class Reference:
    """Finds out a model that mixes tokens unlike we expect, and a kernel that is wrong."""

    def __init__(self, model: Any, hardware: Hardware, dtype: torch.dtype, window: int) -> None:
        config = model.config.get_text_config()
        length = _CPU_TOKENS if hardware.is_cpu else _GPU_TOKENS
        length = min(length, stated_context(config) or length)
        self._tokens = [(7 * i + 3) % config.vocab_size for i in range(length)]
        ids = torch.tensor([self._tokens], device=hardware.device)

        @torch.inference_mode()
        def stock_logits() -> torch.Tensor:
            logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits
            return logits[0, -_COMPARED:].float()

        def round_otherwise(layer: Any, args: Any, out: torch.Tensor) -> torch.Tensor:
            noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
            return out + out * noise.to(out) * torch.finfo(dtype).eps

        with ExitStack() as undo:
            if window > PROBE_WINDOW:  # the stock model reads it in each pass, for its masks
                undo.callback(setattr, config, "sliding_window", window)
                config.sliding_window = PROBE_WINDOW
            self._expected, self._tolerance = stock_logits(), _TOLERANCE
            if dtype != torch.float32:
                with model.get_input_embeddings().register_forward_hook(round_otherwise):
                    rounding = float(self._errors(stock_logits()).median())
                self._tolerance = min(_TOLERANCE + _ROUNDINGS * rounding, _MOST_TOLERANCE)

    def compare(self, forward: Callable[[list[Chunk]], torch.Tensor], has_experts: bool) -> None:
        """In two chunks on scattered pages, and beside another sequence."""
        tokens, pages, cut = self._tokens, [4, 2, 5, 1, 3], len(self._tokens) - _COMPARED
        forward([Chunk(0, tokens[:cut], 0, pages, 1, len(tokens))])
        other = Chunk(1, tokens[:-6:-1], 0, [0], 0)
        errors = self._errors(forward([other, Chunk(0, tokens[cut:], cut, pages, _COMPARED)]))
        # A leak from the other sequence may spoil one row alone. So may rounding, among experts.
        has_outlier = not has_experts and errors.max() > _WORST_ROW * self._tolerance
        if has_outlier or not errors.median() < self._tolerance:
            raise Unsupported(f"its logits in a batch are off by up to {errors.max():.1%}")

    def _errors(self, found: torch.Tensor) -> torch.Tensor:
        return torch.div((found - self._expected).norm(dim=1), self._expected.norm(dim=1))
