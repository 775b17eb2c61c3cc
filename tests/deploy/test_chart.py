import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.support.cluster import Process, environment, wait_for
from tests.support.gguf_file import save_gguf
from tests.support.ports import free_port
from tests.support.teams import using
from tokenwire.settings import WorkerSettings

ROOT = Path(__file__).parents[2]
# The manual's example, which has a group of each kind.
(EXAMPLE,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
BARE = """
keys: {secret: ""}
images: {pullSecrets: [{name: pull}]}
volumes: [{name: ca, configMap: {name: ca}}]
volumeMounts: [{name: ca, mountPath: /etc/ca}]
gateway: {podAnnotations: {prometheus.io/scrape: "true"}}
workers: {a: {model: m, gpus: 0}}
"""
CELLS = """
redis: {cells: [url, b, c]}
flower: {enabled: true, cell: b}
monitoring: {prometheusUrl: "http://prometheus"}
workers:
  chat: {model: m, autoscaling: {enabled: true, generationsPerWorker: 10}}
  rare: {model: r, cells: [c], replicas: 2}
"""

pytestmark = pytest.mark.needs("helm")


def helm(values, *flags):
    command = [
        "helm",
        "template",
        "tokenwire",
        ROOT / "deploy/helm/tokenwire",
        "--kube-version=1.30.0",
        "-n",
        "llm",
    ]
    return subprocess.run(
        [*command, "-f", "-", *flags],
        input=values,
        env=os.environ | {"KUBECONFIG": os.devnull},
        capture_output=True,
        text=True,
    )


def render(values, *flags):
    result = helm(values, *flags)
    assert result.returncode == 0, result.stderr
    return {
        (each["kind"], each["metadata"]["name"]): each
        for each in yaml.safe_load_all(result.stdout)
        if each
    }


def pod_of(objects, name):
    return objects["Deployment", f"tokenwire-{name}"]["spec"]["template"]["spec"]


def device_of(objects, group):
    (container,) = pod_of(objects, f"worker-{group}")["containers"]
    return {each["name"]: each.get("value") for each in container["env"]}.get("TOKENWIRE_DEVICE")


@pytest.mark.needs("kube-apiserver", "etcd", "openssl")
def test_an_api_server_accepts_what_the_chart_renders(kubernetes):
    def create(path, body, status=201):
        answer = kubernetes.post(path, params={"fieldValidation": "Strict"}, json=body)
        assert (answer.status_code, answer.headers.get("warning")) == (status, None), answer.text

    for namespace in ("llm", "bare", "cells", "restricted"):
        labels = (
            {"pod-security.kubernetes.io/enforce": "restricted"}
            if namespace == "restricted"
            else {}
        )
        create("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
    others = set()
    for namespace, values in (("llm", EXAMPLE), ("bare", BARE), ("cells", CELLS)):
        for (kind, name), body in render(values).items():
            if body["apiVersion"].startswith(("keda.sh", "monitoring.coreos.com")):
                others.add(kind)
                continue
            plural = re.sub("y$", "ie", kind.lower()) + "s"
            api = "api" if body["apiVersion"] == "v1" else "apis"
            path = f"/{api}/{body['apiVersion']}/namespaces/{namespace}/{plural}"
            create(path, body | {"spec": body["spec"] | {"misspelt": 1}}, 400)
            create(path, body)
            if kind == "Deployment" and "initContainers" not in (
                pod := body["spec"]["template"]["spec"]
            ):
                create(
                    "/api/v1/namespaces/restricted/pods",
                    {"metadata": {"name": f"{namespace}-{name}"}, "spec": pod},
                )
    assert others == {"ScaledObject", "PodMonitor"}
    assert len(kubernetes.get("/apis/apps/v1/deployments").json()["items"]) == 14


def test_gpus_go_to_whatever_decodes_and_the_autoscaler_owns_its_replicas():
    objects = render(EXAMPLE, "--set-file", f"monitoring.rules={ROOT / 'deploy/alerts.yml'}")

    def gpus(name):
        containers = [
            *pod_of(objects, name).get("initContainers", []),
            *pod_of(objects, name)["containers"],
        ]
        return {
            each["name"]: each["resources"].get("limits", {}).get("nvidia.com/gpu")
            for each in containers
        }

    assert [gpus(f"worker-{name}") for name in ("small", "large", "remote")] == [
        {"worker": 1},
        {"engine": 2, "worker": None},
        {"worker": None},
    ]
    assert [device_of(objects, name) for name in ("small", "large", "remote")] == [
        "cuda",
        None,
        None,
    ]
    assert "replicas" not in objects["Deployment", "tokenwire-worker-small"]["spec"]
    scaled = objects["ScaledObject", "tokenwire-worker-small"]["spec"]
    assert (scaled["scaleTargetRef"]["name"], scaled["minReplicaCount"]) == (
        "tokenwire-worker-small",
        0,
    )
    assert objects["PrometheusRule", "tokenwire"]["spec"] == yaml.safe_load(
        (ROOT / "deploy/alerts.yml").read_text()
    )


def test_files_reach_every_role_and_a_group_on_cpus_asks_for_no_gpu():
    objects = render(BARE, "--set=flower.enabled=true")
    for name in ("gateway", "flower", "worker-a"):
        (container,) = pod_of(objects, name)["containers"]
        assert {"name": "ca", "mountPath": "/etc/ca"} in container["volumeMounts"]
        assert {"name": "ca", "configMap": {"name": "ca"}} in pod_of(objects, name)["volumes"]
    assert (container["resources"], device_of(objects, "a")) == ({}, None)
    template = objects["Deployment", "tokenwire-gateway"]["spec"]["template"]
    assert template["metadata"]["annotations"] == {"prometheus.io/scrape": "true"}


def variables_of(container, secrets):
    """As the kubelet fills them in."""
    found = {}
    for variable in container.get("env", []):
        if source := variable.get("valueFrom", {}).get("secretKeyRef"):
            found[variable["name"]] = secrets[source["name"]][source["key"]]
        else:
            value = re.sub(r"\$\((\w+)\)", lambda name: found[name[1]], variable["value"])
            found[variable["name"]] = value
    return found


def test_gateways_get_every_cell_and_a_group_has_workers_in_each_of_its_own():
    objects = render(CELLS)
    secrets = {
        "tokenwire-redis": {"url": "A", "b": "B", "c": "C"},
        "tokenwire-flower": {"auth": ""},
    }
    names = [name.removeprefix("tokenwire-") for kind, name in objects if kind == "Deployment"]
    containers = {name: pod_of(objects, name)["containers"][0] for name in names}
    urls = {
        name: variables_of(each, secrets)["TOKENWIRE_REDIS_URL"]
        for name, each in containers.items()
    }
    assert urls == {
        "gateway": "A B C",
        "flower": "B",
        "worker-chat": "A",
        "worker-chat-b": "B",
        "worker-chat-c": "C",
        "worker-rare-c": "C",
    }
    assert objects["Deployment", "tokenwire-worker-rare-c"]["spec"]["replicas"] == 2
    scaled = [each["spec"] for (kind, _), each in objects.items() if kind == "ScaledObject"]
    assert [each["triggers"][0]["metadata"]["threshold"] for each in scaled] == ["30"] * 3
    before = render(CELLS, "--set=redis.cells={url},flower.cell=,workers.rare.cells={url}")
    kept = "Deployment", "tokenwire-worker-chat"
    assert before[kept] == objects[kept]


def test_a_worker_takes_settings_as_people_write_them_in_yaml(monkeypatch):
    values = "workers: {a: {model: m, gpus: 0, settings: {quantize: int8, speculation: off}}}"
    (container,) = pod_of(render(values), "worker-a")["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", ""))
    settings = WorkerSettings(_env_file=None)
    assert (settings.quantize, settings.speculation) == ("int8", "off")


def with_engine(fields, url="http://127.0.0.1:8000"):
    upstream = {"url": url, "engine": yaml.safe_load(f"{{image: e, {fields}}}")}
    return yaml.safe_dump({"workers": {"large": {"model": "m", "upstream": upstream}}})


@pytest.mark.parametrize(
    "values",
    [
        EXAMPLE,
        with_engine(""),
        with_engine("args: [m, --host, 0.0.0.0], startupProbe: {periodSeconds: 9}"),
        with_engine("command: [sh, -c, vllm serve m --host=127.0.0.1]"),
    ],
    ids=["example", "bare", "open", "shell"],
)
def test_only_its_worker_can_reach_an_engine(values):
    objects = render(values)
    (engine,) = pod_of(objects, "worker-large")["initContainers"]
    assert engine["args"][-2:] == ["--host", "127.0.0.1"]
    for probe in ("startupProbe", "livenessProbe"):
        assert engine[probe]["exec"]["command"][-1] == "http://127.0.0.1:8000/health"
    assert objects["NetworkPolicy", "tokenwire-worker-large"]["spec"] == {
        "podSelector": objects["Deployment", "tokenwire-worker-large"]["spec"]["selector"],
        "policyTypes": ["Ingress"],
    }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("{}", "give at least one group"),
        ("workers: {a: {gpus: 1}}", "workers.a.model is required"),
        ("workers: {a: {model: m, gpu: 2}}", "'gpu'"),
        ("workers: {Qwen3.5: {model: m}}", "Qwen3.5"),
        ("workers: {a: {model: m, autoscaling: {enabled: true}}}", "monitoring.prometheusUrl"),
        ("workers: {a: {model: m, upstream: {engine: {image: e}}}}", "workers.a.upstream.url"),
        (
            "workers: {a: {model: m, upstream: {url: 'http://127.0.0.1', engine: {image: e}}}}",
            "port",
        ),
        (with_engine("", "http://engine:8000"), "url must be http://127.0.0.1"),
        (with_engine("command: [/bin/bash, -c], args: [vllm serve m]"), "--host 127.0.0.1"),
        (with_engine("readinessProbe: {httpGet: {port: 8000}}"), "readinessProbe must be an exec"),
        ("workers: {a: {model: m, pod: {volumes: []}}}", "pod.volumes"),
        ("workers: {a: {model: m, cells: [b]}}", "workers.a.cells: b is not in redis.cells"),
        (CELLS.replace("cell: b", "cell: d"), "flower.cell: d is not in redis.cells"),
        (CELLS.replace("model: m,", "model: m, cells: [b],"), "must be in every cell"),
        (CELLS + "  chat-b: {model: m}", "chat-b must be unique"),
        (CELLS.replace("b, c]", "b, c, EU_1]"), "workers.chat in cell EU_1"),
    ],
)
def test_wrong_values_are_named(values, message):
    result = helm(values)
    assert result.returncode and message in result.stderr


class Pod:
    """A pod's container as a process, with only its addresses and paths moved to this machine."""

    def __init__(self, spec, secrets, folder):
        folder.mkdir()
        text, self.port = yaml.safe_dump(spec).replace("0.0.0.0", "127.0.0.1"), free_port()
        text = re.sub(
            r"(?<![\w/])/(etc/tokenwire|home/tokenwire|tmp(?=/healthy))", str(folder), text
        )
        spec = yaml.safe_load(re.sub(r"(?<![\w:])(8000|5555)\b", str(self.port), text))
        (self.container,) = spec["containers"]
        for volume in spec.get("volumes", []):
            for name, content in secrets.get(
                volume.get("secret", {}).get("secretName"), {}
            ).items():
                (folder / name).write_text(content)
        env = environment() | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        env |= variables_of(self.container, secrets)
        assert not any(self.probes())
        command = self.container["command"] + self.container.get("args", [])
        self.process = Process(command, folder / "log", env)

    def probes(self):
        return [
            self._passes(probe) for name, probe in self.container.items() if name.endswith("Probe")
        ]

    def _passes(self, probe):
        if "exec" in probe:
            return not subprocess.run(probe["exec"]["command"], capture_output=True).returncode
        named = {each["name"]: each["containerPort"] for each in self.container.get("ports", [])}
        port = named.get(probe["httpGet"]["port"], probe["httpGet"]["port"])
        with suppress(httpx.TransportError):
            return httpx.get(
                f"http://127.0.0.1:{port}{probe['httpGet']['path']}", trust_env=False
            ).is_success
        return False

    def wait_until_healthy(self):
        self.process.wait_until(lambda: all(self.probes()), interval=0.3)


def test_each_container_works_as_a_process_and_a_model_scales_from_zero(cluster, tmp_path):
    group = {
        "model": str(cluster.model),
        "servedName": "tiny",
        "gpus": 0,
        "settings": {"threads": 1},
    }
    values = {
        "workers": {"tiny": group},
        "redis": {"cells": ["url", "b"]},
        "flower": {"enabled": True},
        "gateway": {
            "settings": {
                "max_queue": 5_000_000,
                "cors_origins": ["https://a.example", "https://b.example"],
            }
        },
    }
    objects, pods = render(yaml.safe_dump(values)), []
    secrets = {
        "tokenwire-redis": {"url": cluster.redis.url, "b": cluster.add_cell().redis.url},
        "tokenwire-keys": {"keys.toml": '[app]\nkeys = ["key"]'},
        "tokenwire-flower": {"auth": "op:pw"},
    }

    def run(name):
        assert pod_of(objects, name)["enableServiceLinks"] is False
        pods.append(Pod(pod_of(objects, name), secrets, tmp_path / name))
        cluster.processes.append(pods[-1].process)
        pods[-1].wait_until_healthy()
        return httpx.Client(
            base_url=f"http://127.0.0.1:{pods[-1].port}", trust_env=False, timeout=60
        )

    gateway = run("gateway")
    assert 'tokenwire_queue_depth{model="tiny"} 0' in gateway.get("/metrics").text
    (listed,) = gateway.get("/v1/models", headers=using("key")).json()["data"]
    assert (listed["id"], listed["max_model_len"]) == ("tiny", 0)
    body = {"id": "early", "model": "tiny", "prompt": "Hi", "max_tokens": 3, "background": True}
    body |= {"ignore_eos": True}
    assert gateway.post("/v1/generations", json=body).status_code == 401
    assert gateway.post("/v1/generations", json=body, headers=using("key")).is_success
    assert 'tokenwire_queue_depth{model="tiny"} 1' in gateway.get("/metrics").text
    run("worker-tiny")
    run("worker-tiny-b")
    assert (
        '"finish_reason":"max_length"'
        in gateway.get("/v1/generations/early/events", headers=using("key")).text
    )
    assert gateway.get("/v1/models/tiny", headers=using("key")).json()["max_model_len"]
    flower = run("flower")
    assert flower.get("/api/workers").status_code == 401
    wait_for(lambda: flower.get("/api/workers?refresh=1", auth=("op", "pw")).json())
    for pod in pods:
        pod.process.signal(signal.SIGTERM)
    assert all(pod.process.wait() in (0, -signal.SIGTERM) for pod in pods)
    assert not any("is no setting" in pod.process.output for pod in pods)


@pytest.mark.needs("llama-server", "curl")
def test_an_engine_and_its_worker_work_as_processes(cluster, tmp_path):
    port, weights = free_port(), save_gguf(cluster.model, tmp_path / "model.gguf")
    command = f"llama-server --port {port} --threads 1 --ctx-size 512 --api-key pw --model".split()
    engine = {"image": "llama", "command": [*command, weights], "args": ["--host", "127.0.0.2"]}
    upstream = {"url": f"http://127.0.0.1:{port}", "secret": "llama", "engine": engine}
    values = {"workers": {"tiny": {"model": str(cluster.model), "upstream": upstream}}}
    spec = pod_of(render(yaml.safe_dump(values)), "worker-tiny")
    secrets = {"tokenwire-redis": {"url": cluster.redis.url}, "llama": {"api-key": "pw"}}
    for kind in ("initContainers", "containers"):
        pod = Pod({"containers": spec[kind]}, secrets, tmp_path / kind)
        cluster.processes.append(pod.process)
        pod.wait_until_healthy()
        if kind == "initContainers":
            sockets = psutil.Process(pod.process.pid).net_connections()
            assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
    with cluster.add_gateway().wire() as wire:
        done = wire.generate(prompt="Hi", max_tokens=3, ignore_eos=True)[-1]
    assert done["finish_reason"] == "max_length"
