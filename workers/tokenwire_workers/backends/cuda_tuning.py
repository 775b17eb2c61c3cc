"""What a worker tries on its GPU before it sizes its cache. What fails there steps aside."""

import logging
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from tokenwire.errors import SetupError
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.fused_layers import fuse_layers
from tokenwire_workers.backends.interface import Backend, Unsupported
from tokenwire_workers.backends.kv_cache import Shape, Tensor
from tokenwire_workers.batch import PAGE, Chunk, lay_out
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.kernels.cuda import attention
from tokenwire_workers.loading.hardware import Hardware, is_quantised

# The comparison's step, as each sequence's earlier and new tokens: two long ones and a short one.
_COMPARED = [(1100, 1), (1150, 5), (3, 1)]
_COMPARED_PAGES = 37
_COMPARED_SINK = 8.0  # it weighs about as much as a long context's keys together
_TIMED_CONTEXT = 16384  # or the model's, if that is shorter

log = logging.getLogger(__name__)


def tune(
    batched: Batched, hardware: Hardware, context: int, worst_step: Callable[[Backend], None]
) -> None:
    model, (generation, _) = batched.model, torch.cuda.get_device_capability(hardware.device)
    if generation < 8:
        log.warning("prompts will be slow: Triton uses no tensor cores on GPUs before Ampere")
    with _or_without("fused layers") as undo:
        if not is_quantised(model) and fuse_layers(model, undo):
            batched.check()
    # For few rows transformers copies experts to save launches, which in a graph cost nothing.
    # But on other GPUs the grouped product waits for the device, and so can't be captured.
    if generation in (9, 10) and batched.dtype == torch.bfloat16 and not is_quantised(model):
        with _or_without("grouped experts") as undo:
            stock = model.get_experts_implementation()
            undo.callback(model.set_experts_implementation, stock)
            grouped = {part: name.replace("auto", "grouped_mm") for part, name in stock.items()}
            model.set_experts_implementation(grouped)
            batched.check()
    if hardware.split_context is not False:
        is_required, hardware.split_context = hardware.split_context, False
        with _or_without("split attention", "TOKENWIRE_SPLIT_CONTEXT" if is_required else None):
            trial = partial(_try_splitting, hardware.device, batched.dtype, context)
            seconds_saved = sum(trial(*kind) for kind in batched.attention_kinds)
            hardware.split_context = is_required or seconds_saved > 0
            log.info("split attention saves %.0f µs over a long context", 1e6 * seconds_saved)
    hardware.keep_room_for(partial(worst_step, batched))


@contextmanager
def _or_without(feature: str, required_by: str | None = None) -> Iterator[ExitStack]:
    """Gives a stack of what must be undone if the trial fails."""
    try:
        with ExitStack() as undo:
            yield undo
            undo.pop_all()
    except Exception as error:  # torch's, Triton's or a comparison's
        if required_by:
            raise SetupError(f"{required_by} can't be used: {error!r:.300}") from None
        log.warning("running without %s, which failed with %.300r", feature, error)


def _try_splitting(
    device: torch.device,
    dtype: torch.dtype,
    context: int,
    shape: Shape,
    params: AttentionParams,
    has_sinks: bool,
) -> float:
    """The seconds that it saves one long stream. On random keys, since real ones take long."""
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int, heads: int) -> Tensor:
        return torch.randn(rows, heads, shape.head_dim, generator=generator).to(device, dtype)

    keys, values = (draw(_COMPARED_PAGES * PAGE, shape.kv_heads) for _ in range(2))
    pages = torch.randperm(_COMPARED_PAGES, generator=generator).tolist()
    pages *= _TIMED_CONTEXT // len(keys) + 1
    sinks = keys.new_full([shape.heads], _COMPARED_SINK) if has_sinks else None
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count

    def split_and_unsplit(spans: list[tuple[int, int]]) -> list[Callable[[], Tensor]]:
        chunks = [Chunk(start, [0] * count, start, pages, 0) for start, count in spans]
        layout = lay_out(chunks, attention.block_tokens(shape.heads // shape.kv_heads))
        q = draw(len(layout.tokens), shape.heads) * (1.5 / params.scale / shape.head_dim**0.5)
        columns = (layout.blocks, layout.positions, layout.pages)
        blocks, positions, table = (torch.from_numpy(column).to(device) for column in columns)
        attend = partial(attention.attend, q, keys, values, blocks, positions, table, params, sinks)
        return [partial(attend, multiprocessors), attend]

    found, expected = (attend().float() for attend in split_and_unsplit(_COMPARED))
    error = ((found - expected).norm(dim=2) / expected.norm(dim=2)).max()
    if not error < (1e-4 if dtype == torch.float32 else 0.03):
        raise Unsupported(f"split attention differs from unsplit by {error:.2%} for {shape}")
    split, unsplit = map(_time, split_and_unsplit([(min(context, _TIMED_CONTEXT) - 1, 1)]))
    return unsplit - split


def _time(launch: Callable[[], Tensor]) -> float:
    return min(timeit.repeat(lambda: launch().cpu(), number=1, repeat=10))
