"""A pool of several cells, in which a test can choose where work goes."""

from collections import Counter
from contextlib import contextmanager

from tests.support.cluster import Cluster, wait_for
from tests.support.teams import using
from tokenwire.bus import keys

KEYS = """
ops = {{ keys = ["ops"], operator = true, admin = true }}
shop = {{ keys = ["shop"] }}
books = {{ keys = ["books"] }}
lists = {{ keys = ["lists"] }}
hooked = {{ keys = ["hooked"], webhook = {{ url = "{url}", secret = "{secret}" }} }}
rate = {{ keys = ["rate"], requests_per_minute = 3 }}
open = {{ keys = ["open"], max_open = 3 }}
budget = {{ keys = ["budget"], tokens_per_day = 60 }}
stored = {{ keys = ["stored"], stored_mb = 0.1 }}
user_rate = {{ keys = ["user_rate"], per_user = {{ requests_per_minute = 3 }} }}
user_open = {{ keys = ["user_open"], per_user = {{ max_open = 3 }} }}
user_budget = {{ keys = ["user_budget"], per_user = {{ tokens_per_day = 60 }} }}
"""
COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")


class Cells(Cluster):
    DURABLE = ("--appendonly", "yes")

    def __init__(self, folder, model):
        super().__init__(folder, model, *self.DURABLE)
        self.keys_file, self.gateways = self.folder / "keys.toml", []

    @property
    def reversed_urls(self):
        return " ".join(cell.redis.url for cell in reversed(self.cells))

    def add_gateway(self, **settings):
        return super().add_gateway(keys_file=self.keys_file, **settings)

    def holders(self, id, owner="shop"):
        """The cells that have a generation."""
        return [cell for cell in self.cells if cell.record(id, owner)]

    def wait_for_states(self, wanted):
        """Until every gateway says so of these cells."""
        named = {cell.name: state for cell, state in wanted.items()}.items()
        for gateway in self.gateways:
            wait_for(lambda gateway=gateway: named <= states(gateway).items())

    @contextmanager
    def only(self, cell):
        """New work goes to this cell."""
        others = [each for each in self.cells if each is not cell]
        for other in others:
            other.redis.client.hset(keys.RETIRED, "id", "test")
        try:
            self.wait_for_states(dict.fromkeys(others, "retired"))
            yield
        finally:
            for other in others:
                other.redis.client.delete(keys.RETIRED)
            self.wait_for_states(dict.fromkeys(others, "up"))


def states(gateway):
    cells = gateway.http.get("/v1/status", headers=using("ops")).json()["cells"]
    return {cell["name"]: cell["state"] for cell in cells}


def usage(gateway, key, limit=1000):
    """The sums of a key's rows."""
    sums, query = Counter(), {"limit": limit}
    while True:
        answer = gateway.http.get("/v1/usage", params=query, headers=using(key))
        page = answer.raise_for_status().json()
        for row in page["data"]:
            sums.update({name: row[name] for name in ("requests", *COUNTS)})
        if not page["has_more"]:
            return sums
        query["after"] = page["next"]


def usage_in(dones):
    """What `usage` should say of the generations with these `done` events."""
    counts = {name: sum(done["usage"][name] for done in dones) for name in COUNTS}
    return Counter(requests=len(dones), **counts)


def wire_of(gateway, key="shop"):
    return gateway.wire(additional_headers=using(key))
