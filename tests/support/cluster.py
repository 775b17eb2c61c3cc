"""Real Redis, gateway and worker processes on loopback."""

import json
import multiprocessing
import os
import runpy
import secrets
import signal
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import redis

from tests.support.ports import free_port
from tests.support.wire import Wire
from tokenwire import Client
from tokenwire.bus import keys
from tokenwire.bus.messages import LEASE_MS
from tokenwire.bus.worker import WorkerBus
from tokenwire.cli.private_redis import find_server
from tokenwire.settings.redis_url import RedisUrl

TOKENWIRE = [sys.executable, "-m", "tokenwire"]

# A worker's or a gateway's imports take seconds; a fork of a process that has made them doesn't.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.support.preload"])
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
)


def wait_for(condition, timeout=60, interval=0.01):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__code__} did not hold within {timeout} s")
        time.sleep(interval)
    return result


def environment(**settings):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("TOKENWIRE_")}
    return clean | {f"TOKENWIRE_{name.upper()}": str(value) for name, value in settings.items()}


class _Fork(_forks.Process):
    def poll(self):
        return self.exitcode


def _logging_to(path, main, *arguments):
    log = os.open(path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    main(*arguments)


class Process:
    """A command that can be signalled, and started again."""

    def __init__(self, command, log, env=None):
        self.command, self.log, self.env = command, Path(log), env
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self.command,
                env=self.env,
                cwd=self.log.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def fork(self, main, *arguments):
        """Start as a call of `main`, in place of a command."""
        self.log.touch()
        self._process = _Fork(target=_logging_to, args=(self.log, main, *arguments))
        self._process.start()

    @property
    def pid(self):
        return self._process.pid

    @property
    def exit_code(self):
        return self._process.poll()

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def signal(self, number):
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def wait(self, timeout=60):
        wait_for(lambda: self.exit_code is not None, timeout)
        return self.exit_code

    def wait_until(self, ready, timeout=120, interval=0.02):
        def ready_or_dead():
            assert self.exit_code is None, self.output
            with suppress(httpx.TransportError, redis.RedisError):
                return ready()

        return wait_for(ready_or_dead, timeout, interval)


class RedisServer(Process):
    def __init__(self, folder, *options, password=None):
        self.port, self.folder = free_port(), Path(folder)
        self.password = password or secrets.token_hex(8)
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, decode_responses=True, protocol=2, retry=None)
        command = [find_server(), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        super().__init__(
            [*command, "--requirepass", self.password, *options], self.folder / "redis.log"
        )

    def start(self):
        super().start()
        self.wait_until(self.client.ping)


class Gateway(Process):
    def __init__(self, folder, forked=False, **settings):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        unused = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the default one reads every root CA
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=unused)
        command = None if forked else [*TOKENWIRE, "gateway", "--port", str(self.port)]
        super().__init__(command, folder / f"gateway-{self.port}.log", environment(**settings))

    def start(self):
        if self.command:
            super().start()
        else:
            self.fork(_gateway_main, self.log.parent, self.env | {"TOKENWIRE_PORT": str(self.port)})

    def wait_until_up(self):
        self.wait_until(lambda: self.http.get("/health").is_success)
        return self

    def wire(self, **options):
        return Wire(f"ws://127.0.0.1:{self.port}/v1/ws", **options)

    def client(self, **options):
        return Client(self.url, **options)

    def generation(self, id, **options):
        return self.http.get(f"/v1/generations/{id}", **options).json()


def _gateway_main(folder, env):
    """What `tokenwire gateway` turns into."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    runpy.run_module("tokenwire_gateway", run_name="__main__")


class Worker(Process):
    def __init__(self, folder, step_seconds=0, **settings):
        self.name = settings.setdefault("name", f"worker-{secrets.token_hex(3)}")
        self._arguments = (settings, str(folder), step_seconds)
        super().__init__(None, folder / f"{self.name}.log")

    def start(self):
        self.fork(_worker_main, *self._arguments)


def _worker_main(*arguments):
    from tests.support.worker import main

    main(*arguments)


class Cluster:
    # Gateways are forked while PYTHONPATH is this, the fork server's. Benchmarks leave it unset,
    # so as not to count the fork server's memory as a gateway's.
    fork_path = None

    def __init__(self, folder, model, *redis_options, redis=None):
        self.folder, self.model = Path(folder), model
        self.redis = redis or RedisServer(folder, *redis_options)
        self.bus = WorkerBus(self.redis.url)
        self.processes = [self.redis]
        self.cells = [self]
        self._scripts = []

    def add_cell(self, *redis_options, redis=None):
        """A further Redis, to add workers to. The gateways that are added from now on list it."""
        folder = self.folder / f"cell-{len(self.cells)}"
        folder.mkdir()
        cell = Cluster(self.folder, self.model, redis=redis or RedisServer(folder, *redis_options))
        self.cells.append(cell)
        return cell

    @property
    def name(self):
        """As a cell."""
        return RedisUrl.parse(self.redis.url).name

    @property
    def redis_urls(self):
        return " ".join(cell.redis.url for cell in self.cells)

    def add_gateway(self, **settings):
        forked = os.environ["PYTHONPATH"] == self.fork_path
        gateway = Gateway(self.folder, forked, **{"redis_url": self.redis_urls} | settings)
        self.processes.append(gateway)
        return gateway.wait_until_up()

    def add_worker(self, **settings):
        defaults = {"model": self.model, "served_name": "tiny", "device": "cpu", "threads": 1}
        defaults |= {"redis_url": self.redis.url, "max_batch": 8}
        worker = Worker(self.folder, **defaults | settings)
        self.processes.append(worker)
        worker.wait_until(lambda: self.info(worker))
        return worker

    def info(self, worker):
        """What a live worker last said of itself."""
        return next((w for w in self.bus.workers() if w.name == worker.name and w.alive), None)

    def open_addresses(self):
        """Those of the generations that are queued or running."""
        client = self.redis.client
        due = client.zunion([keys.DUE, keys.WAITS])
        return [a for a in due if client.hget(keys.RECORD + a, "state") in ("queued", "running")]

    def wait_until_idle(self):
        """Nothing is open, and heartbeats since then say that every slot and page is free."""

        def has_news():
            leases = self.redis.client.zrange(keys.WORKERS, 0, -1, withscores=True)
            now = self.now()
            return all(until < now or until - LEASE_MS > since for _, until in leases)

        wait_for(lambda: not self.open_addresses())
        since = self.now() + LEASE_MS / 5  # a heartbeat under way tells of an earlier time
        wait_for(has_news)
        wait_for(self._is_unloaded)

    def clear(self):
        """End what a test has left, which would hold a slot while the next holds the engine."""
        for address in self.open_addresses():
            self.bus.stop(address)
        self.open_gates()
        wait_for(lambda: not self.open_addresses() and self._is_unloaded())

    def _is_unloaded(self):
        return not any(w.busy or w.pages_used for w in self.bus.workers() if w.alive)

    def wait_until_unwatched(self, id):
        """Its watch has lapsed, so its next token pauses it."""
        wait_for(lambda: int(self.record(id)["watched"]) < self.now())

    def now(self):
        """Milliseconds on Redis's clock."""
        seconds, microseconds = self.redis.client.time()
        return seconds * 1000 + microseconds // 1000

    def script(self, *pieces, **options):
        from tests.support.scripts import Script  # which imports torch

        self._scripts.append(Script(self.folder, pieces, **options))
        return self._scripts[-1]

    def open_gates(self):
        while self._scripts:
            self._scripts.pop().allow()

    def record(self, id, owner=""):
        return self.redis.client.hgetall(keys.RECORD + keys.address(owner, id))

    def request(self, id, owner=""):
        """As its worker gets it."""
        address = keys.address(owner, id)
        return json.loads(
            self.bus.run("lifecycle/record", address=address, fields=["request"], large=1)[0]
        )

    def run_out_of_time(self, id):
        """Bring a generation's deadline forward to now, in place of waiting for it."""
        address, seconds = keys.address("", id), self.redis.client.time()[0]
        self.redis.client.hset(keys.RECORD + address, "deadline", seconds * 1000)
        self.redis.client.zadd(keys.DUE, {address: seconds * 1000})

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in reversed(self.processes):
            process.kill()
        self.bus.close()
        for cell in self.cells[1:]:
            cell.__exit__()
