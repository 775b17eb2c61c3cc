"""The stages that go through Redis, a gateway and workers, as a user's requests do."""

import os
import re
import runpy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.gpu_check.plan import Plan
from tests.support.cluster import TOKENWIRE, Cluster, Process, environment, wait_for
from tests.support.wire import ids_of, seqs_of
from tokenwire.cli.load import Server, run_load
from tokenwire.cli.workload import Workload

SLOW_PATH = re.compile(
    r"(?:running without|will be slow|may run out of memory|on the plain back end).*"
)
_MODEL = "random"
_PROMPT_TOKENS = 58  # as in `tokenwire bench`
_START_SECONDS = 400


class Worker(Process):
    """`tokenwire worker`, or in a rehearsal the same code on a pretended GPU."""

    def __init__(self, plan: Plan, cluster: Cluster, name: str, **settings: Any) -> None:
        self.name, self._plan = name, plan
        settings |= {"name": name, "model": cluster.model, "served_name": _MODEL}
        env = environment(redis_url=cluster.redis.url, **settings)
        super().__init__([*TOKENWIRE, "worker"], cluster.folder / f"{name}.log", env)
        cluster.processes.append(self)

    def start(self) -> None:
        self.log.unlink(missing_ok=True)  # an earlier run's
        if self._plan.is_rehearsal:
            self.fork(_rehearse_worker, self._plan, self.env)
        else:
            super().start()

    def check_path(self, cluster: Cluster) -> None:
        info = self.wait_until(lambda: cluster.info(self), _START_SECONDS)
        warnings = SLOW_PATH.findall(self.output)
        assert not warnings, f"it fell back to a slow path: {warnings}"
        assert info.backend == "batched+graphs", f"it runs on {info.backend}"


def _rehearse_worker(plan: Plan, env: dict[str, str]) -> None:
    os.environ.update(env)
    with plan.gpu():
        runpy.run_module("tokenwire_workers", run_name="__main__")


@contextmanager
def _pool(plan: Plan, model: str, names: list[str], **settings: Any) -> Iterator[Any]:
    if plan.is_rehearsal:
        Cluster.fork_path = os.environ["PYTHONPATH"]
    with Cluster(plan.results, model) as cluster:
        workers = {name: Worker(plan, cluster, name, **settings) for name in names}
        gateway = cluster.add_gateway()
        for worker in workers.values():
            worker.check_path(cluster)
        yield cluster, gateway, workers


def time_streams(plan: Plan) -> dict[str, Any]:
    """With no speculation, since a greedy reply to random words repeats itself."""
    model, settings = plan.apart("save_large_model"), plan.settings | {"speculation": "off"}
    options = {"temperature": 0, "max_tokens": plan.reply_tokens, "ignore_eos": True}
    with _pool(plan, model, ["timed"], **settings) as (_, gateway, _):

        def median(streams: int, requests: int, prompt_tokens: int) -> dict[str, Any]:
            load = (
                Server(gateway.url, _MODEL),
                Workload(prompt_tokens, options),
                requests,
                streams,
            )
            runs = [run_load(*load) for _ in range(plan.rounds)]
            for run in runs:
                assert not run["errors"], f"a request failed: {run['first_error']}"
                assert run["tokens"] == requests * plan.reply_tokens, f"tokens are missing: {run}"
            runs.sort(key=lambda run: run["tokens_per_second"])
            rates = [run["tokens_per_second"] for run in runs]
            print(f"{streams} at once, prompts of {prompt_tokens}: {rates} tokens/s", flush=True)
            return runs[len(runs) // 2] | {"prompt_tokens": prompt_tokens, "all_rates": rates}

        runs = [median(streams, max(8, 2 * streams), _PROMPT_TOKENS) for streams in plan.streams]
        runs += [median(1, 1, context) for context in plan.contexts]
    return {"shape": plan.shape, "runs": runs}


def kill_and_stop(plan: Plan) -> dict[str, Any]:
    """One stream: its worker is killed, the other goes on with it, and then it is stopped."""
    model, prompt = plan.apart("save_small_model"), list(range(3, 70))
    settings = {"device": plan.device, "dtype": "float32", "max_batch": 2}
    request = {"prompt": prompt, "seed": 0, "logprobs": True, "ignore_eos": True}
    with (
        _pool(plan, model, ["first", "second"], **settings) as (cluster, gateway, workers),
        gateway.wire() as wire,
    ):
        wire.send("generate", id="check", max_tokens=1900, **request)
        frames = wire.until("token", 5)
        workers.pop(gateway.generation("check")["worker"]).kill()
        killed, (survivor,) = time.monotonic(), workers.values()
        wait_for(lambda: gateway.generation("check")["worker"] == survivor.name)
        so_far = gateway.generation("check")["usage"]["completion_tokens"]
        frames += wire.until("token", so_far - len(ids_of(frames)) + 10)
        pause = time.monotonic() - killed
        wire.send("stop", id="check")
        frames += wire.until("done")
        cluster.wait_until_idle()
        computed = cluster.info(survivor).tokens_computed
    ids, reason = ids_of(frames), frames[-1]["finish_reason"]
    assert reason == "user_stopped", f"the stream ended with {reason}"
    assert seqs_of(frames) == list(range(len(seqs_of(frames)))), "frames were lost or repeated"
    assert 0 < computed < len(ids), f"its second worker computed {computed} of {len(ids)} tokens"
    logprobs = [frame["logprob"] for frame in frames if frame["type"] == "token"]
    stock = plan.apart("stock_logprobs", model, prompt, ids)
    error = max(abs(ours - theirs) for ours, theirs in zip(logprobs, stock, strict=True))
    assert error < 1e-3, f"the stream's logprobs are off by {error:.2g}"
    return {"tokens": len(ids), "pause_seconds": round(pause, 2), "logprob_error": error}
