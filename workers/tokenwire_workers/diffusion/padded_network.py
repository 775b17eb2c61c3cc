"""A stock masked LM over a padded batch. Its attention is full as it comes."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from tokenwire_workers.diffusion.block import Canvas
from tokenwire_workers.loading.hardware import Hardware


class PaddedNetwork:
    """Runs canvases of like length together through a masked LM, with no cache."""

    page_use = (0, 0)

    def __init__(self, model: Any, hardware: Hardware) -> None:
        hardware.place(model)
        self._model = model
        self._device = hardware.device
        self._pad = model.config.pad_token_id or 0
        self._pads = model.config.model_type not in ("fnet", "convbert")  # these mix padding in
        self._logit_index: tuple[list[int], list[int]] = ([], [])
        # Logits for every position would take more memory than all the rest.
        if head := model.get_output_embeddings():
            head.register_forward_pre_hook(lambda _, inputs: inputs[0][self._logit_index])

    def cached(self, key: Hashable) -> int:
        return 0

    @torch.inference_mode()
    def forward(self, canvases: list[Canvas]) -> torch.Tensor:
        # Only lengths within a factor of two go together, or one long text would pad all others.
        groups: dict[int, list[Canvas]] = {}
        for canvas in canvases:
            length = len(canvas.tokens)
            groups.setdefault(length.bit_length() if self._pads else length, []).append(canvas)
        logits: dict[Hashable, torch.Tensor] = {}
        for group in groups.values():
            parts = self._run(group).split([len(canvas.logit_positions) for canvas in group])
            logits |= {canvas.key: part for canvas, part in zip(group, parts, strict=True)}
        return torch.cat([logits[canvas.key] for canvas in canvases])

    def _run(self, canvases: list[Canvas]) -> torch.Tensor:
        self._logit_index = (
            [row for row, canvas in enumerate(canvases) for _ in canvas.logit_positions],
            [position for canvas in canvases for position in canvas.logit_positions],
        )
        rows = [torch.tensor(canvas.tokens) for canvas in canvases]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1).to(self._device)
        real = tokens >= 0
        logits: torch.Tensor = self._model(
            input_ids=tokens.where(real, self._pad), attention_mask=real.long()
        ).logits
        # A few classes use their head's weight without calling it.
        return (logits[self._logit_index] if logits.ndim == 3 else logits).float()

    def release(self, key: Hashable) -> None:
        """It keeps nothing between passes."""
