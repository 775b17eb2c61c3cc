"""A failover costs a pause and not the stream, also when the replica lagged."""

import signal

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.sentinel import SentinelGroup
from tests.support.wire import seqs_of, text_of

LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture(scope="module")
def _replicated(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("replicated")
    with Cluster(folder, model_folder(), redis=SentinelGroup(folder)) as cluster:
        cluster.gateway, cluster.worker = cluster.add_gateway(), cluster.add_worker()
        yield cluster


@pytest.fixture
def replicated(_replicated):
    yield _replicated
    _replicated.open_gates()
    with _replicated.gateway.wire() as wire:  # kombu has followed too
        assert text_of(wire.generate(prompt=_replicated.script("red").prompt)) == "red"
    _replicated.redis.heal()
    assert (_replicated.worker.exit_code, _replicated.gateway.exit_code) == (None, None)
    assert "Traceback" not in _replicated.gateway.output


def begin(cluster, wire, id, **options):
    script = cluster.script(LETTERS, gated=True)
    wire.send("generate", id=id, prompt=script.prompt, **options)
    script.allow(5)
    return script, wire.until("token", 5)


@pytest.mark.parametrize("fault", ["kill_primary", "fail_over"])
def test_a_stream_is_whole_though_the_replica_lagged(replicated, fault):
    with replicated.gateway.wire() as wire:
        script, frames = begin(replicated, wire, fault)
        replicated.redis.lag()
        script.allow(15)
        frames += wire.until("token", 10)
        getattr(replicated.redis, fault)()
        assert int(replicated.record(fault)["seq"]) < 10
        # Computing the lost tokens again would give other ones.
        script.rewrite(LETTERS[:15].upper() + LETTERS[15:])
        script.allow()
        frames += wire.until("done")
    assert (text_of(frames), seqs_of(frames)) == (LETTERS, list(range(30)))
    stored = replicated.gateway.generation(fault)
    assert (stored["text"], stored["usage"]) == (LETTERS, frames[-1]["usage"])
    assert stored["usage"]["completion_tokens"] == 27


@pytest.mark.parametrize("fault", ["kill_primary", "fail_over"])
def test_a_stop_an_end_and_a_delete_just_before_still_hold(replicated, fault):
    gateway, ids = replicated.gateway, [f"{name}-{fault}" for name in ("stop", "end", "delete")]
    stopped, ended, deleted = ids
    with gateway.wire() as wire:
        wire.generate(id=deleted, prompt=replicated.script("red").prompt)
        script, _ = begin(replicated, wire, ended)
        replicated.redis.lag()
        script.allow()
        wire.until("done")
    assert gateway.http.delete(f"/v1/generations/{deleted}").is_success
    getattr(replicated.redis, fault)()
    wait_for(lambda: not replicated.record(deleted))
    script.rewrite(LETTERS.upper())
    wait_for(lambda: replicated.record(ended)["state"] == "done")
    assert gateway.generation(ended)["text"] == LETTERS

    replicated.redis.heal()
    with gateway.wire() as wire:
        script, frames = begin(replicated, wire, stopped)
        wait_for(lambda: script.entered == 6)
        replicated.redis.lag()
        assert gateway.http.post(f"/v1/generations/{stopped}/stop").is_success
        getattr(replicated.redis, fault)()
        wait_for(lambda: replicated.redis.client.keys(f"tw1:stop:*.{stopped}"))
        script.allow()
        frames += wire.until("done")
    assert (text_of(frames), frames[-1]["finish_reason"]) == (LETTERS[:6], "user_stopped")


def test_a_stream_whose_very_claim_was_lost_is_whole(replicated):
    worker, script = replicated.worker, replicated.script(LETTERS, gated=True)
    with replicated.gateway.wire() as wire:
        worker.signal(signal.SIGSTOP)
        wire.send("generate", id="unclaimed", prompt=script.prompt)
        frames = wire.until("accepted")
        replicated.redis.lag()
        worker.signal(signal.SIGCONT)
        script.allow(10)
        frames += wire.until("token", 10)
        script.rewrite(LETTERS[:10].upper() + LETTERS[10:])
        worker.signal(signal.SIGSTOP)
        replicated.redis.fail_over()
        assert replicated.record("unclaimed")["state"] == "queued"
        script.allow()
        worker.signal(signal.SIGCONT)
        frames += wire.until("done")
    assert (text_of(frames), seqs_of(frames)) == (LETTERS, list(range(30)))
    assert frames[-1]["usage"]["prompt_tokens"] == frames[1]["prompt_tokens"]


def test_a_generation_that_the_replica_never_had_is_lost_and_not_made_anew(replicated):
    with replicated.gateway.wire() as wire:
        replicated.redis.lag()
        script, frames = begin(replicated, wire, "unknown")
        replicated.redis.fail_over()
        frames += wire.until("done")
    script.allow()
    replicated.wait_until_idle()
    assert (text_of(frames), frames[-1]["error"]["code"]) == (LETTERS[:5], "stream_lost")
    assert not replicated.redis.client.keys("tw1:*.unknown")
