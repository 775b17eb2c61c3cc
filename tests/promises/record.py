"""Writes down what a release offers and stores. With that release checked out in $R:

    PYTHONPATH=$R/shared:$R/gateway:$R/workers:$R python -P tests/promises/record.py NAME

The release's own `tests.support` starts its processes. Once written, a folder is never edited.
"""

import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.promises import snapshot, surface
from tests.promises.model import save_stable_model
from tests.support.cluster import Cluster, wait_for
from tests.support.http import ask
from tests.support.models import save_model
from tests.support.teams import SECRET, Receiver, complete, start, using
from tokenwire.settings import GatewaySettings
from tokenwire_gateway.access import tokens
from tokenwire_gateway.access.keys import Authenticator
from tokenwire_gateway.access.policy import Claims

KEY = "a-key-for-these-tests"
KEYS_FILE = f"""
[app]
keys = ["{KEY}"]
[auditor]
keys = ["auditor-key"]
admin = true
[hooked]
keys = ["hooked-key"]
webhook = {{ url = "RECEIVER", secret = "{SECRET}" }}
[budgeted]
keys = ["budgeted-key"]
tokens_per_day = 4
[user-budgeted]
keys = ["user-budgeted-key"]
per_user = {{ tokens_per_day = 4 }}
[rated]
keys = ["rated-key"]
requests_per_minute = 1
[user-rated]
keys = ["user-rated-key"]
per_user = {{ requests_per_minute = 1 }}
[narrow]
keys = ["narrow-key"]
max_open = 1
"""
SPENT = ["budgeted", "user-budgeted", "rated", "user-rated"]  # by one request of ada's
CLAIMS = {
    "models": ["another"],
    "max_tokens": 3,
    "max_priority": "low",
    "system": "Be brief",
    "generation": "finished",
}
YEAR_2100 = 4102444800
SAMPLED = {"temperature": 0.8, "top_k": 40, "ignore_eos": True}
UNWATCHED = SAMPLED | {"background": True}
ORDER = {"chat": "order", "metadata": {"order": 4}}
REQUESTS = {
    "finished": SAMPLED | ORDER | {"prompt": "Once", "seed": 1, "max_tokens": 8, "top_logprobs": 1},
    "stopped": SAMPLED | {"prompt": "Twice", "seed": 2, "max_tokens": 500},
    "failed": {"prompt": [10**6]},
    "paused": SAMPLED
    | {"messages": ask("Go on"), "seed": 2**63 + 1, "max_tokens": 40, "frequency_penalty": 0.5},
    "running": UNWATCHED | {"prompt": "Now", "seed": 5, "max_tokens": 40, "regex": "[a-z ]{99}"},
    "reserved": UNWATCHED | ORDER | {"messages": ask("Soon"), "seed": 4, "max_tokens": 12},
    "queued": UNWATCHED | {"prompt": "Next", "seed": 3, "max_tokens": 12},
}
UNFINISHED = ["paused", "running", "reserved", "queued"]
GROUP = SAMPLED | {"prompt": "Both", "seed": 6, "max_tokens": 10, "n": 2}
COUNT = {"model": "tiny", "messages": ask("How many?")}
LISTS = ["", "?chat=order", "?state=done", "?state=paused", "?state=queued"]
TURNS = [
    {"input": "Hello", "instructions": "Be brief", "metadata": {"topic": "greeting"}},
    {"input": "Tell me more"},
    {"input": [{"role": "user", "content": [{"type": "input_text", "text": "Wh\u00ff?"}]}]},
]
GREEDY = {"temperature": 0, "max_output_tokens": 16}


def record_surface(scratch, folder):
    with surface.serving(scratch, save_model(scratch / "model")) as pool:
        for name, part in surface.PARTS.items():
            lines = sorted(set(part(pool)))
            (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))


def record_stored(scratch, folder):
    model, keys_file = save_stable_model(scratch / "model"), scratch / "keys.toml"
    with Receiver(lambda post: 500) as receiver, Cluster(scratch, model) as pool:
        keys_file.write_text(KEYS_FILE.replace("RECEIVER", receiver.url))
        seen = {"api_key": KEY, "keys_file": KEYS_FILE, "requests": REQUESTS} | _tokens()
        gateway = pool.add_gateway(keys_file=keys_file)
        gateway.http.headers.update(using(seen["token"]))
        worker = pool.add_worker(name="old", step_seconds=0.1, max_batch=2)
        with ThreadPoolExecutor() as threads:
            seen |= _leave_ended_work(gateway, seen["token"]) | _leave_accounts(gateway, receiver)
            with gateway.wire(additional_headers=using(seen["token"])) as wire:
                calls = _leave_open_work(pool, gateway, worker, wire, threads, seen)
                gateway.signal(signal.SIGSTOP)
                stored = snapshot.export(pool.redis.client)
                gateway.signal(signal.SIGCONT)
            _check(stored)
            _write(folder / "redis.json", stored)
            pool.add_worker()
            group, count = (call.result().json() for call in calls)
        seen["group"] = {"id": group["id"], "texts": [each["text"] for each in group["choices"]]}
        seen["count"] |= count
        with gateway.wire(additional_headers=using(seen["token"])) as wire:
            seen["unbroken"] = {id: wire.generate(**REQUESTS[id]) for id in UNFINISHED}
        request = {"input": "And then?", "previous_response_id": seen["response"]["id"]} | GREEDY
        answer = gateway.http.post("/v1/responses", json=request).json()
        seen["follow_up"] = {"request": request, "answer": answer}
    _write(folder / "seen.json", seen)


def _tokens():
    """The route mints for a day at most."""
    issuer = Authenticator(GatewaySettings(api_keys=[f"app:{KEY}"])).identify(KEY).api_key

    def mint(**claims):
        return tokens.mint(issuer, "ada", YEAR_2100, Claims(**claims))

    confined = {name: mint(**{name: value}) for name, value in CLAIMS.items()}
    return {"token": mint(), "expires_at": YEAR_2100, "confined": confined, "claims": CLAIMS}


def _leave_ended_work(gateway, token):
    http, chain, link = gateway.http, [], {}
    for turn in TURNS:
        id = http.post("/v1/responses", json=turn | link | GREEDY).json()["id"]
        chain.append(http.get(f"/v1/responses/{id}").json())
        link = {"previous_response_id": id}
    with gateway.wire(additional_headers=using(token)) as wire:
        frames = {id: wire.generate(id=id, **REQUESTS[id]) for id in ("finished", "failed")}
        wire.send("generate", id="stopped", **REQUESTS["stopped"])
        frames["stopped"] = wire.until("token", 2)
        wire.send("stop", id="stopped")
        frames["stopped"] += wire.until("done")
        wire.send("generate", id="paused", **REQUESTS["paused"])
        frames["paused"] = wire.until("token", 3)
    wait_for(lambda: gateway.generation("paused")["state"] == "paused")
    return {"frames": frames, "response": chain[-1], "chain": chain}


def _leave_accounts(gateway, receiver):
    for name in SPENT:
        complete(gateway, f"{name}-key", subject="ada").raise_for_status()
    start(gateway, "hooked-key", id="told", subject="ada", **ORDER).raise_for_status()
    body = {"input": "Later", "background": True} | GREEDY
    gateway.http.post("/v1/responses", json=body, headers=using("hooked-key")).raise_for_status()
    wait_for(lambda: len({post.body for post in receiver.posts}) == 3)
    usage = gateway.http.get("/v1/usage", headers=using("auditor-key")).json()["data"]
    webhooks = [json.loads(body) for body in sorted({post.body for post in receiver.posts})]
    return {"usage": usage, "webhooks": webhooks, "at_a_limit": [*SPENT, "narrow"]}


def _leave_open_work(pool, gateway, worker, wire, threads, seen):
    """What follows the kill must be over before the worker's lease is: `_check` says if it was."""
    http, redis, frames = gateway.http, pool.redis.client, seen["frames"]
    wire.send("generate", id="running", **REQUESTS["running"])
    frames["running"] = wire.until("token", 3)
    wire.send("detach", id="running")
    worker.kill()
    for id in ("reserved", "queued"):
        wire.send("generate", id=id, **REQUESTS[id])
        frames[id] = wire.until("accepted")[-1:]
    start(gateway, "narrow-key").raise_for_status()
    start(gateway, "hooked-key", id="untold", **ORDER).raise_for_status()
    before = set(redis.keys("*:record:*"))
    count = threads.submit(http.post, "/v1/messages/count_tokens", json=COUNT)
    (record,) = wait_for(lambda: set(redis.keys("*:record:*")) - before)
    seen["count"] = {"id": record.partition(".")[2]}
    group = threads.submit(http.post, "/v1/completions", json=GROUP)
    wait_for(lambda: redis.keys("*:group:*"))
    seen["generations"] = {id: gateway.generation(id) for id in REQUESTS}
    pages = {query: http.get(f"/v1/generations{query}").json() for query in LISTS}
    seen["lists"] = {query: [each["id"] for each in page["data"]] for query, page in pages.items()}
    return group, count


def _check(stored):
    values = {key: each["value"] for key, each in stored["keys"].items()}
    records = {key.partition(".")[2]: value for key, value in values.items() if ":record:" in key}
    assert records["running"]["state"] == "running"
    assert records["reserved"]["reserved"] and not records["queued"].get("reserved")
    assert any(":celery:worker:" in key for key in values)
    assert sum(":webhook:" in key for key in values) == 3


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
