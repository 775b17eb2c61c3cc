"""/metrics. It is read from Redis, so every gateway says the same."""

from collections.abc import Iterator
from itertools import accumulate

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.messages import BUCKETS_MS
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.operations.key_metrics import key_metrics
from tokenwire_gateway.operations.status import summarize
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


class _PoolCollector(Collector):
    """Presents one reading of the pool as Prometheus metrics."""

    def __init__(self, stats: PoolStats, has_room: bool) -> None:
        self._has_room = has_room
        # Two workers may have been given one name, and a series must not be there twice.
        self._workers = {(worker.model, worker.name): worker for worker in stats.workers}
        self._status = summarize(stats)
        self._counters = stats.counters

    def collect(self) -> Iterator[Metric]:
        for field, (name, help) in _MODEL_GAUGES.items():
            gauge = GaugeMetricFamily(f"tokenwire_{name}", help, labels=["model"])
            for model in self._status.models:
                gauge.add_metric([model.model], getattr(model, field))
            yield gauge
        full = GaugeMetricFamily("tokenwire_redis_full", _FULL_HELP, labels=["model"])
        for model in self._status.models:
            full.add_metric([model.model], not self._has_room)
        yield full
        for field, (kind, name, help) in _WORKER_METRICS.items():
            family = kind(f"tokenwire_{name}", help, labels=["model", "worker"])
            for labels, worker in self._workers.items():
                family.add_metric(labels, getattr(worker, field))
            yield family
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


def scraper(
    generations: Generations, bus: GatewayBus, authenticator: Authenticator
) -> SharedReading[bytes]:
    """Makes the page. Anybody may ask for it, so those who do at once share one."""

    async def scrape() -> bytes:
        of_keys = await key_metrics(bus, authenticator, bool(generations.settings.keys_file))
        stats, has_room = await generations.pool.stats(), await generations.relay.has_room()
        return generate_latest(_PoolCollector(stats, has_room)) + of_keys

    return SharedReading(scrape, _SCRAPE_REST)


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """The whole pool, for Prometheus."""
    return Response(await request.app.state.scrape(), media_type=CONTENT_TYPE_LATEST)
