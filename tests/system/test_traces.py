import logging
import sys
from functools import partial

import pytest

from tests.support import cluster as processes
from tests.support.cluster import wait_for
from tests.support.http import ask
from tests.support.teams import Receiver, mint, using
from tests.support.traces import export_to, spans_at, traced_worker
from tokenwire.tracing import exporting_spans, start_span

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_one_trace_shows_a_request_its_waits_and_both_attempts_around_a_kill(cluster, monkeypatch):
    with Receiver() as receiver:
        for name, value in export_to(receiver).items():
            monkeypatch.setenv(name, value)
        gateway = cluster.add_gateway(api_keys="shop:shop-key", log_level="debug")
        with monkeypatch.context() as patch:
            patch.setattr(processes, "_worker_main", partial(traced_worker, export_to(receiver)))
            first = cluster.add_worker(log_level="debug")
            script, token = cluster.script(*"abcd", gated=True), mint(gateway, "shop-key", "ann")
            script.allow(2)
            headers = using(token) | {"traceparent": f"00-{TRACE}-{CALLER}-01"}
            body = {"messages": ask(script.prompt), "stream": True, "max_tokens": 9}
            with gateway.http.stream(
                "POST", "/v1/chat/completions", json=body, headers=headers
            ) as answer:
                lines = answer.iter_lines()
                next(line for line in lines if '"content":"a"' in line)
                second = cluster.add_worker(log_level="debug")
                first.kill()
                script.allow()
                assert "data: [DONE]" in list(lines)
        watcher = mint(gateway, "shop-key", "ann", generation="a")
        assert (
            gateway.http.get("/v1/generations/a/events", params={"token": watcher}).status_code
            == 404
        )
        with gateway.wire(additional_headers=using(token)) as wire:
            wire.generate(prompt=script.prompt)
        wait_for(lambda: len(spans_at(receiver)) >= 11)

    spans = sorted(
        (span for span in spans_at(receiver) if span.trace == TRACE),
        key=lambda span: (span.parent != CALLER, span.start, span.end),
    )
    request, _, lost, wait, last = spans
    assert [span.name for span in spans] == [
        "POST /v1/chat/completions",
        "wait",
        "chat tiny",
        "wait",
        "chat tiny",
    ]
    assert [span.parent for span in spans] == [CALLER] + [request.id] * 4
    assert (request.service, last.service, request.values["tokenwire.key"]) == (
        "tokenwire-gateway",
        "tokenwire-worker",
        "shop",
    )
    assert (lost.values["tokenwire.worker"], lost.values["error.type"]) == (
        first.name,
        "worker_lost",
    )
    assert (
        last.values["tokenwire.worker"],
        last.values["gen_ai.usage.output_tokens"],
        last.values["gen_ai.request.max_tokens"],
    ) == (second.name, 5, 9)
    assert lost.values["gen_ai.request.max_tokens"] == 9
    assert lost.start < lost.end <= wait.end == last.start < last.end
    on_socket = next(span for span in spans_at(receiver) if span.name == "generate /v1/ws")
    assert {span.name for span in spans_at(receiver) if span.parent == on_socket.id} == {
        "wait",
        "text_completion tiny",
    }

    said = (
        b"".join(post.body for post in receiver.posts).decode("latin-1")
        + gateway.output
        + first.output
        + second.output
    )
    assert not [secret for secret in (script.prompt, "shop-key", "eyJ") if secret in said]


def test_a_wait_that_no_worker_ends_has_its_span(cluster, monkeypatch):
    with Receiver() as receiver:
        for name, value in export_to(receiver).items():
            monkeypatch.setenv(name, value)
        gateway = cluster.add_gateway(expected_models="tiny")
        headers = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
        answer = gateway.http.post(
            "/v1/completions", json={"prompt": "Hi", "timeout": 0.2}, headers=headers
        )
        assert answer.status_code == 504
        wait_for(lambda: len(spans_at(receiver)) >= 2)
    request, wait = sorted(spans_at(receiver), key=lambda span: span.name)
    assert (wait.name, wait.trace, wait.parent) == ("wait", TRACE, request.id)
    assert wait.end - wait.start >= 0.2e9 and wait.values["tokenwire.attempt"] == 1


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"OTEL_SDK_DISABLED": "true"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf"),
        ({}, "the otel extra"),
    ],
)
def test_what_cannot_be_exported_is_a_warning(monkeypatch, caplog, variables, warning):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    for name, value in (export_to(Receiver()) | variables).items():
        monkeypatch.setenv(name, value)
    with caplog.at_level(logging.WARNING), exporting_spans("gateway"):
        assert start_span(None, "SERVER", "a") is None
    assert warning in caplog.text and bool(warning) == bool(caplog.text)
