"""/metrics. It is read from Redis, so every gateway says the same."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, cast

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from tokenwire.bus.messages import BUCKETS_MS
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.operations.status import summarize
from tokenwire_gateway.streams.cells.merging import Series, Totals
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.streams.pool import PoolStats
from tokenwire_gateway.streams.shared_reading import SharedReading

router = APIRouter()

_SCRAPE_REST = 0.1
_MODEL_GAUGES = {
    "queued": ("queue_depth", "Generations that wait for a slot"),
    "running": ("running", "Generations that hold a slot"),
    "free_slots": ("free_slots", "Slots free on workers that take new work"),
    "workers": ("workers", "Live workers"),
}
_FULL_HELP = "1 while Redis has no memory left for new requests"
_WORKER_METRICS = {
    "pages": (GaugeMetricFamily, "cache_pages", "Pages in a worker's KV cache"),
    "pages_used": (GaugeMetricFamily, "cache_pages_used", "Pages that running generations hold"),
    "prompt_tokens": (CounterMetricFamily, "worker_prompt_tokens", "Prompt tokens, by worker"),
    "cached_tokens": (CounterMetricFamily, "worker_cached_tokens", "Those found in its cache"),
    "drafts_run": (CounterMetricFamily, "draft_tokens", "Tokens that speculation guessed and ran"),
    "drafts_accepted": (CounterMetricFamily, "draft_tokens_accepted", "Those that were right"),
}
# By the bus's name: the metric, its help, its label, and the values that are shown even at zero.
_COUNTERS = {
    "tokens": ("tokens", "Tokens", "kind", ["prompt", "cached", "completion"]),
    "finished": ("finished", "Generations that ended", "reason", ["eos_token", "error"]),
    "refused": ("refused", "Requests refused at a limit", "limit", ["queue", "open", "rate"]),
    "failovers": ("failovers", "Moves off a worker", "cause", ["lease", "drain"]),
    "pauses": ("pauses", "Pauses for want of a viewer", None, [""]),
    "gave_way": ("gave_way", "Times that a reply gave up its slot to another", None, [""]),
}
_HISTOGRAMS = {
    "wait": ("queue_wait_seconds", "From queueing to a worker's claim, for each attempt"),
    "first_token": ("time_to_first_token_seconds", "From acceptance to the first token"),
    "between_tokens": ("time_between_tokens_seconds", "From one token to the next"),
}
_KEY_METRICS = {
    "key_tokens": (CounterMetricFamily, "Tokens of ended generations", ["key", "model", "kind"]),
    "webhooks": (CounterMetricFamily, "Tries of webhooks", ["key", "outcome"]),
    "webhooks_pending": (GaugeMetricFamily, "Webhooks yet to be delivered", ["key"]),
    "keys_file_error": (GaugeMetricFamily, "1 while this gateway can't use its keys file", []),
}


class _Page(Collector):
    """Presents one reading of the pool as Prometheus metrics."""

    def __init__(self, stats: PoolStats, has_room: bool, of_keys: dict[Series, int]) -> None:
        self._stats, self._has_room, self._of_keys = stats, has_room, sorted(of_keys.items())

    def collect(self) -> Iterator[Metric]:
        models, gauge = summarize(self._stats).models, GaugeMetricFamily
        for field, (name, help) in _MODEL_GAUGES.items():
            values = {(each.model,): getattr(each, field) for each in models}
            yield _family(gauge, name, help, ["model"], values)
        values = {(each.model,): not self._has_room for each in models}
        yield _family(gauge, "redis_full", _FULL_HELP, ["model"], values)
        values = {(cell.name,): cell.state != "down" for cell in self._stats.cells}
        yield _family(gauge, "cell_up", "1 while a cell's Redis answers", ["cell"], values)
        for field, (kind, name, help) in _WORKER_METRICS.items():
            # Two workers may have been given one name, and a series must not be there twice.
            named = {(w.model, w.name): getattr(w, field) for w in self._stats.workers}
            yield _family(kind, name, help, ["model", "worker"], named)
        yield from map(self._counter, _COUNTERS)
        yield from map(self._histogram, _HISTOGRAMS)
        for name, (kind, help, labels) in _KEY_METRICS.items():
            own = {series[1:]: value for series, value in self._of_keys if series[0] == name}
            yield _family(kind, name, help, labels, own)

    def _counter(self, source: str) -> Metric:
        name, help, label, always = _COUNTERS[source]
        counters, labels = self._stats.counters, ["model", label] if label else ["model"]
        seen = sorted({*always, *(series[1] for series in counters if series[0] == source)})
        values = {
            (model, each): counters.get((source, each, model), 0)
            for model in self._stats.queue_depths
            for each in seen
        }
        return _family(CounterMetricFamily, name, help, labels, values)

    def _histogram(self, source: str) -> Metric:
        (name, help), counters = _HISTOGRAMS[source], self._stats.counters
        histogram = HistogramMetricFamily(f"tokenwire_{name}", help, labels=["model"])
        bounds = [*(str(ms / 1000) for ms in BUCKETS_MS), "+Inf"]
        for model in self._stats.queue_depths:
            counts = [counters.get((source, str(b), model), 0) for b in (*BUCKETS_MS, "inf")]
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            histogram.add_metric([model], buckets, counters.get((source, "sum", model), 0) / 1000)
        return histogram


def _family(kind: Any, name: str, help: str, labels: list[str], rows: Mapping[Any, int]) -> Metric:
    family = kind(f"tokenwire_{name}", help, labels=labels)
    for label_values, value in rows.items():
        family.add_metric(label_values[: len(labels)], value)
    return cast(Metric, family)


def scraper(generations: Generations, authenticator: Authenticator) -> SharedReading[bytes]:
    """Makes the page. Anybody may ask for it, so those who do at once share one."""
    totals, pool = Totals(generations.cells), generations.pool

    async def scrape() -> bytes:
        names = list(authenticator.webhooks)
        of_keys = await totals.read(lambda cell: cell.reports.totals(names))
        for name in names:  # a counter must be seen at zero, or its first step is no increase
            of_keys.setdefault(("webhooks", name, "dropped"), 0)
        if generations.settings.keys_file:
            of_keys["keys_file_error",] = int(authenticator.file_error is not None)
        return generate_latest(_Page(await pool.stats(), await pool.has_room(), of_keys))

    return SharedReading(scrape, _SCRAPE_REST)


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """The whole pool, for Prometheus."""
    return Response(await request.app.state.scrape(), media_type=CONTENT_TYPE_LATEST)
