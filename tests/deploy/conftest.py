import secrets
import subprocess

import httpx
import pytest

from tests.support.cluster import Process
from tests.support.ports import free_port


@pytest.fixture
def kubernetes(tmp_path):
    """A client of a real API server on loopback. Nothing runs what it is given."""
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = ["etcd", "--data-dir", "etcd", "--unsafe-no-fsync", f"--initial-cluster=default={peer}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
    subprocess.run(["openssl", "genrsa", "-out", tmp_path / "key.pem"], check=True)
    token, port = secrets.token_hex(8), free_port()
    (tmp_path / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": "certificates",
        "token-auth-file": "tokens.csv",
        "service-account-issuer": "tests",
        "service-account-key-file": "key.pem",
        "service-account-signing-key-file": "key.pem",
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # no controller makes the default one
    }
    command = ["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
    processes = [Process(etcd, tmp_path / "etcd.log"), Process(command, tmp_path / "server.log")]
    url, headers = f"https://127.0.0.1:{port}", {"Authorization": f"Bearer {token}"}
    try:
        with httpx.Client(
            base_url=url, headers=headers, verify=False, trust_env=False, timeout=60
        ) as client:
            processes[1].wait_until(lambda: client.get("/readyz").is_success, interval=0.2)
            yield client
    finally:
        for process in reversed(processes):
            process.kill()
