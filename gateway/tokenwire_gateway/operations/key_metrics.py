"""The part of /metrics that is about keys."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Depends
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenwire_gateway.web.dependencies import AuthenticatorDep, GenerationsDep, LedgerDep

_FAMILIES = {
    "key_tokens": (CounterMetricFamily, "Tokens of ended generations", ["key", "model", "kind"]),
    "webhooks": (CounterMetricFamily, "Tries of webhooks", ["key", "outcome"]),
    "webhooks_pending": (GaugeMetricFamily, "Webhooks yet to be delivered", ["key"]),
    "keys_file_error": (GaugeMetricFamily, "1 while this gateway can't use its keys file", []),
}


class _KeyCollector(Collector):
    """Presents values, each named by its metric and its labels, as Prometheus metrics."""

    def __init__(self, values: dict[tuple[str, ...], int]) -> None:
        self._values = values

    def collect(self) -> Iterator[Metric]:
        for name, (kind, help, labels) in _FAMILIES.items():
            family = kind(f"tokenwire_{name}", help, labels=labels)
            for (metric, *label_values), value in sorted(self._values.items()):
                if metric == name:
                    family.add_metric(label_values, value)
            yield family


async def _key_metrics(
    ledger: LedgerDep, authenticator: AuthenticatorDep, generations: GenerationsDep
) -> bytes:
    values = await ledger.totals(list(authenticator.webhooks))
    for name in authenticator.webhooks:
        # A counter must be seen at zero, or its first step is no increase.
        values.setdefault(("webhooks", name, "dropped"), 0)
    if generations.settings.keys_file:
        values["keys_file_error",] = int(authenticator.file_error is not None)
    return generate_latest(_KeyCollector(values))


KeyMetrics = Annotated[bytes, Depends(_key_metrics)]
