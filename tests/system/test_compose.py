"""Each compose service as a process, with only its addresses and paths moved to this machine."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.cluster import Process, environment, wait_for
from tests.support.http import payloads
from tests.support.ports import free_port
from tokenwire import Client
from tokenwire.errors import SetupError
from tokenwire_workers.loading.hardware import lock_a_gpu

ROOT = Path(__file__).parents[2]
SECRETS = {
    "REDIS_PASSWORD": "pw",
    "TOKENWIRE_API_KEYS": "app:key",
    "TOKENWIRE_FLOWER_AUTH": "op:pw",
}


def dot_env(**more):
    lines = (ROOT / ".env.example").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line)) | SECRETS | more


@pytest.mark.needs("nginx", "curl", "redis-server", "redis-cli")
def test_every_service_starts_turns_healthy_serves_and_stops(tmp_path, model_folder):
    variables = dot_env(TOKENWIRE_MODEL=model_folder(), TOKENWIRE_DEVICE="cpu")
    ports = {port: str(free_port()) for port in ("6379", "8000", "8080", "5555")}
    moves = {"@redis:": "@127.0.0.1:", " gateway:8000": " 127.0.0.1:8000", "0.0.0.0": "127.0.0.1"}
    moves |= {
        "listen ": "listen 127.0.0.1:",
        "/tmp/": f"{tmp_path}/",
        "/etc/nginx/": f"{tmp_path}/",
    }
    moves |= {"/home/tokenwire/": f"{tmp_path}/", "/etc/tokenwire/": f"{ROOT}/deploy/"}
    moves |= {"-h redis": "-h 127.0.0.1", "-h, redis": "-h, 127.0.0.1"}

    def localised(name):
        text = re.sub(
            r"\$\{(\w+):[?-](.*?)}", lambda m: variables.get(m[1], m[2]), (ROOT / name).read_text()
        )
        text = re.sub("|".join(map(re.escape, moves)), lambda m: moves[m[0]], text)
        return re.sub(rf"\b({'|'.join(ports)})\b", lambda m: ports[m[0]], text)

    (tmp_path / "tokenwire.conf").write_text(localised("deploy/nginx.conf"))
    services, running = yaml.safe_load(localised("docker-compose.yml"))["services"], []
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    try:
        for name, service in services.items():
            env = environment() | path | (variables if "env_file" in service else {})
            env |= service.get("environment", {})
            kind, *check = service["healthcheck"]["test"]

            def healthy(check=check, kind=kind, env=env):
                return not subprocess.run(
                    check, shell=kind == "CMD-SHELL", env=env, capture_output=True
                ).returncode

            assert not healthy()
            running.append(Process(service["command"], tmp_path / f"{name}.log", env))
            running[-1].wait_until(healthy, interval=0.5)

        proxy, flower = (f"http://127.0.0.1:{ports[port]}" for port in ("8080", "5555"))
        request = {"prompt": "Hello", "seed": 1, "max_tokens": 9}
        stream = Client(proxy, api_key="key").generate(**request)
        assert len(list(stream)) >= 9
        headers = {"Authorization": "Bearer key", "Origin": proxy}
        lines = httpx.post(
            f"{proxy}/v1/completions", json=request | {"stream": True}, headers=headers, timeout=60
        ).text
        assert (
            "".join(c["choices"][0]["text"] for c in payloads(lines.split("\n"))[:-1])
            == stream.text
        )
        assert [
            httpx.get(f"{proxy}/{route}").status_code for route in ("v1/models", "metrics")
        ] == [401, 404]
        assert httpx.get(f"{flower}/api/workers").status_code == 401
        workers = f"{flower}/api/workers?refresh=1"
        wait_for(lambda: httpx.get(workers, auth=("op", "pw"), timeout=60).json())
    finally:
        for process in reversed(running):
            process.signal(signal.SIGTERM)
            process.wait()


@pytest.mark.needs("docker-compose")
@pytest.mark.parametrize(
    "variant", [None, "cpu.yml", "share-redis.yml", "vllm.yml", "embeddings.yml"]
)
def test_compose_accepts_the_files(tmp_path, variant):
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    (tmp_path / ".env").write_text(
        "".join(f"{k}={v}\n" for k, v in dot_env(REDIS_ADDRESS="127.0.0.1").items())
    )
    files = ["-f", "docker-compose.yml", *(["-f", ROOT / "deploy" / variant] if variant else [])]
    result = subprocess.run(
        ["docker-compose", *files, "config"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert ("nvidia" in result.stdout) == (variant != "cpu.yml")
    services = yaml.safe_load(result.stdout)["services"]
    if variant == "vllm.yml":
        networks = set(services["vllm"]["networks"])
        beside = {name for name, each in services.items() if networks & set(each["networks"])}
        assert (beside, services["vllm"].get("ports")) == ({"vllm", "worker"}, None)
        assert set(services["redis"]["networks"]) <= set(services["worker"]["networks"])
    else:
        device = services["worker"]["environment"]["TOKENWIRE_DEVICE"]
        assert device == ("cpu" if variant == "cpu.yml" else "cuda")
    if variant == "embeddings.yml":
        group = [services[name] for name in ("worker", "embedder", "reranker")]
        assert len({each["environment"]["TOKENWIRE_MODEL"] for each in group}) == 3
        assert ["deploy" in each for each in group] == [True, False, False]


def test_replicas_take_one_gpu_each(tmp_path):
    assert [lock_a_gpu(tmp_path, 2) for _ in range(2)] == [0, 1]
    with pytest.raises(SetupError, match="every GPU has a worker already"):
        lock_a_gpu(tmp_path, 2)
