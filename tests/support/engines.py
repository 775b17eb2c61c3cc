"""Real inference servers on loopback, and workers that have them decode.

vLLM pins libraries that exclude ours, so its tests run only if VLLM_PYTHON names the Python of a
virtual environment that has it.
"""

import os
import re
import secrets
import signal
import sys
from contextlib import suppress

import httpx
import psutil

from tests.support.cluster import Process, environment
from tests.support.ports import free_port
from tokenwire.settings import DEFAULT_MODEL

KEY = "the-engine's-key"
SLOTS, CONTEXT = 8, 1024
_WITHOUT_TORCH = (
    "import runpy, sys; sys.modules.update(torch=None, numba=None);"
    "runpy.run_module('tokenwire_workers', run_name='__main__')"
)


class Engine(Process):
    """A server of the default model, in float32."""

    def __init__(self, folder, command, env=None):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        headers = {"authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        address = ["--host", "127.0.0.1", "--port", str(port), "--api-key", KEY]
        super().__init__([*command, *address], folder / f"engine-{port}.log", env)

    def wait_until_up(self):
        self.wait_until(lambda: self.http.get("/health").is_success, timeout=600, interval=0.1)
        return self

    def signal(self, number):
        """vLLM is several processes."""
        if self.exit_code is None:
            for child in psutil.Process(self.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)
        super().signal(number)

    def revive(self):
        if self.exit_code is not None:
            self.start()
        self.signal(signal.SIGCONT)
        return self.wait_until_up()


class LlamaServer(Engine):
    name = "llama-server"

    def __init__(self, folder, gguf_file, threads=1, options=None):
        options = options or ["--parallel", str(SLOTS), "--ctx-size", str(SLOTS * CONTEXT)]
        command = ["llama-server", "--model", gguf_file, "--threads", str(threads), *options]
        super().__init__(folder, [*command, "--no-warmup"], os.environ | _threads(threads))

    def greedy(self, prompt_ids, count):
        """Its own ids and text."""
        body = {"prompt": prompt_ids, "n_predict": count, "temperature": 0, "return_tokens": True}
        answer = self.http.post("/completion", json=body).json()
        return answer["tokens"], answer["content"]

    @property
    def calls(self):
        return self.output.count("processing task")

    def is_idle(self):
        return not any(slot["is_processing"] for slot in self.http.get("/slots").json())

    def tokens_of_last_call(self):
        slots = [slot for slot in self.http.get("/slots").json() if "id_task" in slot]
        return max(slots, key=lambda slot: slot["id_task"])["next_token"][0]["n_decoded"]


class Vllm(Engine):
    name = "vllm"

    def __init__(self, folder, threads=1):
        command = [os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server"]
        command += ["--model", DEFAULT_MODEL, "--dtype", "float32", "--enforce-eager"]
        command += ["--max-model-len", str(CONTEXT), "--enable-prompt-tokens-details"]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        env |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"} | _threads(threads)
        env |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        self._counted = 0
        super().__init__(folder, command, env)

    def greedy(self, prompt_ids, count):
        body = {"prompt": prompt_ids, "max_tokens": count, "temperature": 0}
        answer = self.http.post("/v1/completions", json=body | {"return_token_ids": True}).json()
        return answer["choices"][0]["token_ids"], answer["choices"][0]["text"]

    @property
    def calls(self):
        return self.output.count("POST /v1/completions")

    def is_idle(self):
        return self._metric("num_requests_running") == 0

    def tokens_of_last_call(self):
        """If this was also asked before that call."""
        before, self._counted = self._counted, self._metric("generation_tokens_total")
        return self._counted - before

    def _metric(self, name):
        line = re.search(rf"^vllm:{name}\S* (\S+)", self.http.get("/metrics").text, re.MULTILINE)
        return int(float(line[1]))


class UpstreamWorker(Process):
    """The real worker, in a process that can import neither torch nor Numba."""

    def __init__(self, cluster, url, **settings):
        self.name = f"worker-{secrets.token_hex(3)}"
        defaults = {"name": self.name, "redis_url": cluster.redis.url, "served_name": "smol"}
        defaults |= {"upstream": url, "upstream_api_key": KEY}
        log = cluster.folder / f"{self.name}.log"
        self._cluster = cluster
        super().__init__(
            [sys.executable, "-c", _WITHOUT_TORCH], log, environment(**defaults | settings)
        )
        cluster.processes.append(self)

    @property
    def is_serving(self):
        info = self._cluster.info(self)
        return bool(info and info.serving)

    def revive(self):
        if self.exit_code is not None:
            self.start()
        self.wait_until(lambda: self.is_serving)
        return self


def _threads(count):
    return {"OMP_NUM_THREADS": str(count), "MKL_NUM_THREADS": str(count)}
