"""The recurrence of gated delta nets and of Mamba 2 on the CPU, a token at a time."""

from tokenwire_workers.batch import Indices
from tokenwire_workers.kernels.cpu.compiler import PANEL, kernel
from tokenwire_workers.kernels.cpu.linear import Floats
from tokenwire_workers.kernels.cpu.thread_pool import WorkCounters, current_item, take, wait
from tokenwire_workers.kernels.cpu.vectors import load, splat, store


@kernel
def scan(
    counters: WorkCounters,
    thread: int,
    spans: Indices,
    inputs: tuple[Floats, Floats, Floats, Floats, Floats],
    corrects: bool,
    states: Floats,
    out: Floats,
) -> None:
    """See `Recurrence._scan`. A panel of a state stays in the L1 cache for a whole chunk."""
    q, k, v, decays, rates = inputs
    heads, depth = v.shape[1], k.shape[2]
    while take(counters, thread, len(spans) * heads):
        span, head = divmod(current_item(counters, thread), heads)
        first_row, tokens, source, target = spans[span]
        key_head = head // (heads // k.shape[1])
        for column in range(0, v.shape[2], PANEL):
            old, new = (
                states[source, head, column * depth :],
                states[target, head, column * depth :],
            )
            for row in range(first_row, first_row + tokens):
                query, key, decay = q[row, key_head], k[row, key_head], splat(decays[row, head])
                recalled = result = splat(0)
                for i in range(depth if corrects else 0):
                    recalled = recalled + splat(key[i]) * load(old, i * PANEL)
                update = (load(v[row, head], column) - decay * recalled) * splat(rates[row, head])
                for i in range(depth):
                    cells = decay * load(old, i * PANEL) + splat(key[i]) * update
                    store(new, i * PANEL, cells)
                    result = result + splat(query[i]) * cells
                store(out[row, head], column, result)
                old = new
    wait(counters, thread)
