"""OpenTelemetry spans, if the OTEL_* variables ask for them. Otherwise nothing is imported."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Span, Tracer

Attributes = Mapping[str, str | int | float | list[str] | None]

log = logging.getLogger(__name__)
_tracers: list["Tracer"] = []  # one, while spans are exported


@contextmanager
def exporting_spans(role: str) -> Iterator[bool]:
    """Gives whether any are exported.

    Clusters set these variables for everything, so what can't be honoured is only a warning.
    """
    with ExitStack() as on_exit:
        try:
            if _is_asked_for():
                provider = _provider(role)
                _tracers.append(provider.get_tracer("tokenwire"))
                on_exit.callback(provider.shutdown)  # sends what is left
                on_exit.callback(_tracers.clear)
        except ImportError:
            log.warning("no traces are sent: they need the otel extra")
        yield bool(_tracers)


def _provider(role: str) -> "TracerProvider":
    """Never made the global one, which libraries would fill with URLs and exceptions' texts."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": f"tokenwire-{role}"})
    provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


def _is_asked_for() -> bool:
    def variable(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    exporter = variable("TRACES_EXPORTER")
    endpoint = variable("EXPORTER_OTLP_TRACES_ENDPOINT") or variable("EXPORTER_OTLP_ENDPOINT")
    protocol = variable("EXPORTER_OTLP_TRACES_PROTOCOL") or variable("EXPORTER_OTLP_PROTOCOL")
    if not (exporter or endpoint) or exporter == "none" or variable("SDK_DISABLED") == "true":
        return False
    if exporter not in ("", "otlp") or protocol not in ("", "http/protobuf"):
        log.warning(
            "no traces are sent: OTEL_TRACES_EXPORTER must be otlp, "
            "and OTEL_EXPORTER_OTLP_PROTOCOL http/protobuf"
        )
        return False
    return True


def start_span(
    traceparent: str | None, kind: str, name: str, start_ms: int | None = None
) -> "Span | None":
    """A span under `traceparent`, or None if spans are not exported."""
    if not _tracers:
        return None
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""})
    start = start_ms and start_ms * 10**6
    return _tracers[0].start_span(name, parent, SpanKind[kind], start_time=start)


def traceparent_of(span: "Span") -> str:
    context = span.get_span_context()
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


def end_span(
    span: "Span", attributes: Attributes, error: str | None, end_ms: int | None = None
) -> None:
    """`error` is a code, and never a message, which could quote a request."""
    from opentelemetry.trace import StatusCode

    everything = {**attributes, "error.type": error}
    span.set_attributes({name: value for name, value in everything.items() if value is not None})
    if error:
        span.set_status(StatusCode.ERROR)
    span.end(end_ms and end_ms * 10**6)
