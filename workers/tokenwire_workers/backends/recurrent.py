"""Recurrent layers over packed tokens, with each sequence's state in a page.

The layers stay transformers' own. Only the functions in which they mix tokens are replaced: a short
convolution, and the scan of a gated delta net (Qwen3.5) or of Mamba 2 (Nemotron 3, Granite 4).
"""

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from transformers.activations import ACT2FN

from tokenwire_workers.backends.attention_plug import current_pass
from tokenwire_workers.backends.kv_cache import Batch, Tensor
from tokenwire_workers.kernels.cpu.linear import padded
from tokenwire_workers.kernels.cpu.scan import scan as cpu_scan
from tokenwire_workers.loading.hardware import Hardware

# For each kind of layer that doesn't attend, its states: a convolution's, and then a scan's.
STATES_BY_LAYER = {"linear_attention": 2, "conv": 1, "mlp": 0, "moe": 0}
_LEAST_LOG_DECAY = -50.0  # less changes no result, and makes subnormal numbers, which are slow


class Recurrence:
    """A model's recurrent states. Page 0 stays zero, as every sequence's state before its start."""

    def __init__(self, model: Any, hardware: Hardware) -> None:
        # transformers lets a kernel replace these, but only one from the hub, and for all models.
        replaced = {
            "causal_conv1d_forward": Recurrence._convolve,
            "torch_chunk_gated_delta_rule": Recurrence._gated_delta,
            "mamba2_scan_forward": Recurrence._mamba,
        }
        for source in {sys.modules[type(layer).__module__] for layer in model.modules()}:
            for name, ours in replaced.items():
                if (stock := vars(source).get(name)) and not isinstance(stock, partial):
                    setattr(source, name, partial(_dispatch, ours, stock))
        # It warns that its own functions are slow, and they only run for the check at start-up.
        logging.getLogger("transformers.integrations.hub_kernels").addFilter(
            lambda record: "reference PyTorch implementation" not in record.getMessage()
        )
        self.states: list[Tensor] = []  # in the order of their use, as the first pass finds them
        self._hardware, self._pages = hardware, 0
        self._weights: dict[torch.nn.Module, Tensor] = {}

    @property
    def page_bytes(self) -> int:
        return sum(states[0].nbytes for states in self.states)

    def allocate(self, pages: int) -> None:
        self._pages = pages
        self.states = [each.new_empty(1 + pages, *each.shape[1:]) for each in self.states]
        for states in self.states:
            states[0] = 0

    def begin(self, batch: Batch) -> None:
        self._batch, self._used = batch, 0
        self._taps: dict[int, tuple[Tensor, Tensor]] = {}

    def _next_states(self, like: Tensor, *shape: int) -> Tensor:
        if self._used == len(self.states):
            self.states.append(like.new_zeros(2, *shape))
        self._used += 1
        return self.states[self._used - 1]

    def _find_taps(self, kept: int) -> tuple[Tensor, Tensor]:
        """The inputs before each row, and at each chunk's end, among all states and then rows."""
        first_rows, counts, _, _ = self._batch.spans.T
        arange = partial(torch.arange, device=counts.device)

        def before(chunks: Tensor, ends: Tensor) -> Tensor:
            rows = ends[:, None] + arange(-kept, 0)
            offsets = rows - first_rows[chunks, None]
            in_states = (chunks[:, None] + 1) * kept + offsets
            return torch.where(offsets < 0, in_states, len(counts) * kept + rows)

        rows = arange(len(self._batch.tokens))
        # Rows that only pad a step count as the last chunk's.
        chunks = torch.bucketize(rows, counts.cumsum(0), right=True).clamp(max=len(counts) - 1)
        return before(chunks, rows).T.contiguous(), before(arange(len(counts)), first_rows + counts)

    def _convolve(
        self, conv: Any, x: Tensor, *_: Any, activation: str | None = None, **__: Any
    ) -> Tensor:
        """`x` is [1, channels, rows]. The state is a sequence's last inputs."""
        kept, spans = conv.kernel_size[0] - 1, self._batch.spans
        if conv not in self._weights:
            self._weights[conv] = conv.weight[:, 0].T.float().contiguous()
        if kept not in self._taps:
            self._taps[kept] = self._find_taps(kept)
        weights, (taps, last) = self._weights[conv], self._taps[kept]
        states = self._next_states(x, kept, x.shape[1])
        inputs = torch.cat((states.index_select(0, spans[:, 2]).flatten(0, 1), x[0].T))
        states.index_copy_(0, spans[:, 3], functional.embedding(last, inputs))
        out = inputs[-x.shape[2] :] * weights[-1]
        for tap in range(kept):  # all at once would take four times the memory, and be slower
            out.addcmul_(inputs.index_select(0, taps[tap]), weights[tap])
        out = out if conv.bias is None else out.add_(conv.bias)
        out = ACT2FN[activation](out) if activation else out
        return out.to(x.dtype).T[None]

    def _gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (q[0].float(), k[0].float()))
        out = self._scan(q * q.shape[-1] ** -0.5, k, v[0], g[0], beta[0], corrects=True)
        return out[None].to(v.dtype), None

    def _mamba(
        self, layer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        x = x[0].unflatten(1, (layer.num_heads, -1))
        q, k = (each[0].unflatten(1, (layer.n_groups, -1)) for each in (c, b))
        dt = functional.softplus(dt[0].float() + layer.dt_bias).clamp(*layer.time_step_limit)
        out = self._scan(q, k, x, -layer.A_log.float().exp() * dt, dt, corrects=False)
        return out.addcmul(x, layer.D[:, None]).flatten(1)[None]

    def _scan(
        self, q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, rates: Tensor, corrects: bool
    ) -> Tensor:
        """For each token and head: S *= decay; S += rate * outer(k, v); the result is q @ S.

        If it `corrects`, v is first less k @ S. `q`, `k` and `v` are [rows, heads, size].
        """
        spans, (rows, heads, width) = self._batch.spans, v.shape
        v = functional.pad(v, (0, padded(width) - width))
        decays = log_decays.clamp(min=_LEAST_LOG_DECAY).exp()
        inputs = [each.float().contiguous() for each in (q, k, v, decays, rates)]
        out = torch.zeros_like(inputs[2])
        states = self._next_states(out, heads, k.shape[2] * v.shape[2])
        if self._hardware.is_cpu:
            arrays = (spans.numpy(), tuple(each.numpy() for each in inputs))
            arguments = (*arrays, corrects, states.numpy(), out.numpy())
            self._hardware.thread_pool.run(8 * rows * states[0].numel(), cpu_scan, *arguments)
        elif self._pages:  # not in the first pass, which only finds the shapes
            from tokenwire_workers.kernels.cuda import scan

            scan.scan(spans, inputs, corrects, states, out)
        return out[..., :width]


def _dispatch(ours: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (current := current_pass.get(None)) and current.recurrence:
        return ours(current.recurrence, *args, **kwargs)
    return stock(*args, **kwargs)
