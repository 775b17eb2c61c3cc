"""The part of /metrics that is about keys."""

from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenwire.bus.gateway import GatewayBus
from tokenwire_gateway.access.keys import Authenticator

_FAMILIES = {
    "key_tokens": (CounterMetricFamily, "Tokens of ended generations", ["key", "model", "kind"]),
    "webhooks": (CounterMetricFamily, "Tries of webhooks", ["key", "outcome"]),
    "webhooks_pending": (GaugeMetricFamily, "Webhooks yet to be delivered", ["key"]),
    "keys_file_error": (GaugeMetricFamily, "1 while this gateway can't use its keys file", []),
}


class _KeyCollector(Collector):
    """Presents values, each named by its metric and its labels, as Prometheus metrics."""

    def __init__(self, values: dict[tuple[str, ...], int]) -> None:
        self._values = sorted(values.items())

    def collect(self) -> Iterator[Metric]:
        for name, (kind, help, labels) in _FAMILIES.items():
            family = kind(f"tokenwire_{name}", help, labels=labels)
            for (metric, *label_values), value in self._values:
                if metric == name:
                    family.add_metric(label_values, value)
            yield family


async def key_metrics(bus: GatewayBus, authenticator: Authenticator, has_file: bool) -> bytes:
    values = await bus.totals(list(authenticator.webhooks))
    for name in authenticator.webhooks:
        # A counter must be seen at zero, or its first step is no increase.
        values.setdefault(("webhooks", name, "dropped"), 0)
    if has_file:
        values["keys_file_error",] = int(authenticator.file_error is not None)
    return generate_latest(_KeyCollector(values))
