"""A worker that exports spans, and the spans that a receiver has been sent."""

import os
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def export_to(receiver):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}


def traced_worker(variables, *arguments):
    """A forked worker has the fork server's environment, and not the test's."""
    os.environ.update(variables)
    from tests.support.worker import main

    main(*arguments)


def spans_at(receiver):
    return [
        SimpleNamespace(
            service=_values(resource.resource.attributes)["service.name"],
            name=span.name,
            trace=span.trace_id.hex(),
            id=span.span_id.hex(),
            parent=span.parent_span_id.hex(),
            start=span.start_time_unix_nano,
            end=span.end_time_unix_nano,
            values=_values(span.attributes),
        )
        for post in list(receiver.posts)
        for resource in ExportTraceServiceRequest.FromString(post.body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}
