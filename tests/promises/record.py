"""Writes down what a release offers and stores. With that release checked out in $R:

    PYTHONPATH=$R/shared:$R/gateway:$R/workers:$R:. python -P -m tests.promises.record NAME

The release's own `tests.support` starts its processes. Once written, a folder is never edited.
"""

import json
import signal
import socket
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.promises import snapshot, surface
from tests.promises.model import save_stable_model
from tests.support.cluster import Cluster, wait_for
from tests.support.http import ask
from tests.support.models import save_model

try:
    from tokenwire_gateway.access.keys import Authenticator
except ImportError:  # its name in the first release
    from tokenwire_gateway.access import Access as Authenticator

KEY = "a-key-for-these-tests"
YEAR_2100 = 4102444800
SAMPLED = {"temperature": 0.8, "top_k": 40, "ignore_eos": True}
REQUESTS = {
    "finished": SAMPLED | {"prompt": "Once", "seed": 1, "max_tokens": 8, "top_logprobs": 1},
    "paused": SAMPLED
    | {"messages": ask("Go on"), "seed": 2**63 + 1, "max_tokens": 40, "frequency_penalty": 0.5},
    "queued": SAMPLED | {"prompt": "Next", "seed": 3, "max_tokens": 12, "background": True},
}
FIRST_TURN = {"input": "Hello", "instructions": "Be brief", "metadata": {"topic": "greeting"}}
GREEDY = {"temperature": 0, "max_output_tokens": 16}


def record_surface(scratch, folder):
    with surface.serving(scratch, save_model(scratch / "model")) as pool:
        for name, part in surface.PARTS.items():
            lines = sorted(set(part(pool)))
            (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))


def record_stored(scratch, folder):
    # The route mints for a day at most.
    token = Authenticator([f"app:{KEY}"]).identify(KEY).mint("ada", YEAR_2100)
    headers = {"authorization": f"Bearer {token}"}
    with Cluster(scratch, save_stable_model(scratch / "model")) as pool:
        gateway = pool.add_gateway(api_keys=f"app:{KEY}")
        gateway.http.headers.update(headers)
        worker = pool.add_worker(name="old", step_seconds=0.1)
        with gateway.wire(additional_headers=headers) as wire:
            frames = {"finished": wire.generate(id="finished", **REQUESTS["finished"])}
            first = gateway.http.post("/v1/responses", json=FIRST_TURN | GREEDY).json()
            wire.send("generate", id="paused", **REQUESTS["paused"])
            frames["paused"] = wire.until("token", 3)
        wait_for(lambda: gateway.generation("paused")["state"] == "paused")
        worker.kill()
        wait_for(lambda: not pool.info(worker))
        with gateway.wire(additional_headers=headers) as wire:
            wire.send("generate", id="queued", **REQUESTS["queued"])
            frames["queued"] = wire.until("accepted")
        redis = pool.redis.client
        wait_for(lambda: list(redis.scan_iter(_type="list")))
        generations = {id: gateway.generation(id) for id in REQUESTS}
        response = gateway.http.get(f"/v1/responses/{first['id']}").json()
        gateway.signal(signal.SIGSTOP)
        _write(folder / "redis.json", snapshot.export(redis))
        gateway.signal(signal.SIGCONT)

        pool.add_worker()
        with gateway.wire(additional_headers=headers) as wire:
            unbroken = {id: wire.generate(**REQUESTS[id]) for id in ("paused", "queued")}
        follow_up = {"input": "And then?", "previous_response_id": first["id"]} | GREEDY
        answer = gateway.http.post("/v1/responses", json=follow_up).json()
    seen = {"api_key": KEY, "token": token, "expires_at": YEAR_2100, "requests": REQUESTS}
    seen |= {"generations": generations, "frames": frames, "unbroken": unbroken}
    seen |= {"response": response, "follow_up": {"request": follow_up, "answer": answer}}
    _write(folder / "seen.json", seen)


def _write(path, data):
    # Celery signs each task with the sender's host.
    text = json.dumps(data, indent=1).replace(f"@{socket.gethostname()}", "@localhost")
    path.write_text(text + "\n")


if __name__ == "__main__":
    release = Path(__file__).with_name("releases") / sys.argv[1]
    for name, record in {"stored": record_stored, "surface": record_surface}.items():
        (release / name).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory() as scratch:
            record(Path(scratch), release / name)
