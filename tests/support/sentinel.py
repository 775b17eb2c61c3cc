"""A primary, its replica and a sentinel. It stands in for a `RedisServer` in a `Cluster`."""

import secrets
from contextlib import suppress
from pathlib import Path

import redis

from tests.support.cluster import Process, RedisServer, wait_for
from tests.support.ports import free_port
from tokenwire.cli.private_redis import find_server

NAME = "tokens"


class SentinelGroup:
    """`client` is the primary's. The faults return once the replica has been promoted."""

    def __init__(self, folder, down_after_ms=1000):
        self.password, self.port = secrets.token_hex(8), free_port()
        self.url = f"redis+sentinel://:{self.password}@127.0.0.1:{self.port}/{NAME}"
        self._down_after_ms = down_after_ms
        self.primary, self.replica = (self._server(Path(folder, name)) for name in "ab")
        self.replica.client.replicaof("127.0.0.1", self.primary.port)
        self._wait_for_link()
        config = Path(folder, "sentinel.conf")
        config.write_text(
            f"bind 127.0.0.1\nport {self.port}\n"
            f"sentinel monitor {NAME} 127.0.0.1 {self.primary.port} 1\n"
            f"sentinel auth-pass {NAME} {self.password}\n"
        )
        self.sentinel = Process([find_server(), config, "--sentinel"], Path(folder, "sentinel.log"))
        self.sentinel_client = redis.Redis(
            "127.0.0.1", self.port, decode_responses=True, protocol=2
        )
        self.sentinel.wait_until(self.sentinel_client.ping)
        # By default it would notice a healed replica only within ten seconds.
        self.sentinel_client.execute_command("SENTINEL", "DEBUG", "info-period", 200)
        self._wait_for_replica()

    @property
    def client(self):
        return self.primary.client

    def lag(self):
        """From here to the next fault, nothing reaches the replica."""
        offset = self.client.info("replication")["master_repl_offset"]
        wait_for(lambda: self.replica.client.info("replication")["slave_repl_offset"] >= offset)
        self.replica.client.config_set("masterauth", "wrong")
        self.replica.client.client_kill_filter(_type="master")

    def kill_primary(self):
        # Only now, so that a loaded machine causes no failover of its own.
        self.sentinel_client.sentinel_set(NAME, "down-after-milliseconds", self._down_after_ms)
        self.primary.kill()
        self._wait_for_switch()
        self.sentinel_client.sentinel_set(NAME, "down-after-milliseconds", 30_000)

    def fail_over(self):
        """`SENTINEL FAILOVER`. The old primary goes on taking writes until `heal`."""
        self.sentinel_client.sentinel_failover(NAME)
        self._wait_for_switch()

    def heal(self):
        """Make the old primary a replica, ready for the next fault."""
        if self.replica.exit_code is not None:
            self.replica.start()
        self.client.config_set("masterauth", self.password)
        self.replica.client.replicaof("127.0.0.1", self.primary.port)
        self._wait_for_link()
        self._wait_for_replica()

    def kill(self):
        for process in (self.sentinel, self.primary, self.replica):
            process.kill()

    def _server(self, folder):
        folder.mkdir()
        options = ("--masterauth", self.password, "--repl-diskless-sync-delay", "0")
        return RedisServer(folder, *options, password=self.password)

    def _wait_for_link(self):
        info = self.replica.client.info
        self.replica.wait_until(lambda: info("replication").get("master_link_status") == "up")

    def _wait_for_replica(self):
        def is_known():
            replicas = self.sentinel_client.sentinel_slaves(NAME)
            return [(r["flags"], r["master-link-status"]) for r in replicas] == [("slave", "ok")]

        wait_for(is_known)

    def _wait_for_switch(self):
        def has_switched():
            with suppress(redis.RedisError):
                return self.sentinel_client.sentinel_master(NAME)["port"] == self.replica.port

        wait_for(has_switched)
        self.primary, self.replica = self.replica, self.primary
