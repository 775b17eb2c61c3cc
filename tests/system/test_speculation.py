"""Speculation in a pool: its metrics, and a reply that moves between workers."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import wait_for
from tests.support.wire import seqs_of
from tests.workers.causal.test_speculation import RAMBLING


def proposals(gateway, worker):
    """How many it has run, and how many were accepted."""
    families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    values = {s.name: s.value for s in samples if s.labels.get("worker") == worker.name}
    return values["tokenwire_draft_tokens_total"], values["tokenwire_draft_tokens_accepted_total"]


def tokens(frames):
    return [(f["token_id"], f["text"], f["logprob"]) for f in frames if f["type"] == "token"]


def test_a_reply_that_loses_its_worker_equals_one_made_without_speculation(cluster):
    request = RAMBLING | {"max_tokens": 300, "logprobs": True, "frequency_penalty": 0.01}
    gateway, first = cluster.add_gateway(), cluster.add_worker()
    gate = cluster.script("a" * 300, gated=True)
    with gateway.wire() as wire, gateway.wire() as other:
        # The gate holds the whole engine, so that the reply is in its middle when the worker dies.
        other.send("generate", prompt=gate.prompt)
        wait_for(lambda: gate.entered)
        wire.send("generate", **request)
        wait_for(lambda: cluster.info(first).busy == 2)
        gate.allow(60)
        frames = wire.until("token")
        wait_for(lambda: 0 < proposals(gateway, first)[1] < proposals(gateway, first)[0])
        first.kill()
        gate.allow()
        second = cluster.add_worker()
        frames += wire.until("done")
        wait_for(lambda: proposals(gateway, second)[1])
        second.kill()
        third = cluster.add_worker(speculation="off")
        unbroken = wire.generate(**request)
    assert tokens(frames) == tokens(unbroken) and len(tokens(frames)) == 300
    assert seqs_of(frames) == seqs_of(unbroken)
    assert proposals(gateway, third) == (0, 0)
