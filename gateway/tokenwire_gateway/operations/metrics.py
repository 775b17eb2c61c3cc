"""/metrics. It is read from Redis, so every gateway says the same."""

from collections.abc import Iterator
from itertools import accumulate

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from tokenwire.bus.scripts import BUCKETS_MS
from tokenwire_gateway.operations.status import summarize
from tokenwire_gateway.streams.pool import PoolStats
from tokenwire_gateway.web.dependencies import GenerationsDep

router = APIRouter()

_MODEL_GAUGES = {
    "queued": ("queue_depth", "Generations that wait for a slot"),
    "running": ("running", "Generations that hold a slot"),
    "free_slots": ("free_slots", "Slots free on workers that take new work"),
    "workers": ("workers", "Live workers"),
}
_WORKER_GAUGES = {
    "pages": ("cache_pages", "Pages in a worker's KV cache"),
    "pages_used": ("cache_pages_used", "Pages that running generations hold"),
}
# By the bus's name: the metric, its help, its label, and the values that are shown even at zero.
_COUNTERS = {
    "tokens": ("tokens", "Tokens", "kind", ["prompt", "cached", "completion"]),
    "finished": ("finished", "Generations that ended", "reason", ["eos_token", "error"]),
    "refused": ("refused", "Requests refused at a limit", "limit", ["queue", "open", "rate"]),
    "failovers": ("failovers", "Moves off a worker", "cause", ["lease", "drain"]),
    "pauses": ("pauses", "Pauses for want of a viewer", None, [""]),
}
_HISTOGRAMS = {
    "first_token": ("time_to_first_token_seconds", "From acceptance to the first token"),
    "between_tokens": ("time_between_tokens_seconds", "From one token to the next"),
}


class _PoolCollector(Collector):
    """Presents one reading of the pool as Prometheus metrics."""

    def __init__(self, stats: PoolStats) -> None:
        self._status = summarize(stats)
        self._counters = stats.counters

    def collect(self) -> Iterator[Metric]:
        for field, (name, help) in _MODEL_GAUGES.items():
            gauge = GaugeMetricFamily(f"tokenwire_{name}", help, labels=["model"])
            for model in self._status.models:
                gauge.add_metric([model.model], getattr(model, field))
            yield gauge
        for field, (name, help) in _WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(f"tokenwire_{name}", help, labels=["model", "worker"])
            # Two workers may have been given one name, and a series must not be there twice.
            for labels, worker in {(w.model, w.name): w for w in self._status.workers}.items():
                gauge.add_metric(labels, getattr(worker, field))
            yield gauge
        yield from map(self._counter, _COUNTERS)
        yield from map(self._histogram, _HISTOGRAMS)

    def _counter(self, source: str) -> Metric:
        name, help, label, always = _COUNTERS[source]
        labels = ["model", label] if label else ["model"]
        counter = CounterMetricFamily(f"tokenwire_{name}", help, labels=labels)
        values = sorted({*always, *(key[1] for key in self._counters if key[0] == source)})
        for model in (each.model for each in self._status.models):
            for value in values:
                count = self._counters.get((source, value, model), 0)
                counter.add_metric([model, value] if label else [model], count)
        return counter

    def _histogram(self, source: str) -> Metric:
        name, help = _HISTOGRAMS[source]
        histogram = HistogramMetricFamily(f"tokenwire_{name}", help, labels=["model"])
        bounds = [*(str(ms / 1000) for ms in BUCKETS_MS), "+Inf"]
        for model in (each.model for each in self._status.models):
            counts = [self._counters.get((source, str(b), model), 0) for b in (*BUCKETS_MS, "inf")]
            total_ms = self._counters.get((source, "sum", model), 0)
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            histogram.add_metric([model], buckets, total_ms / 1000)
        return histogram


@router.get("/metrics", response_class=Response)
async def metrics(generations: GenerationsDep) -> Response:
    """The whole pool, for Prometheus."""
    text = generate_latest(_PoolCollector(await generations.pool.stats()))
    return Response(text, media_type=CONTENT_TYPE_LATEST)
