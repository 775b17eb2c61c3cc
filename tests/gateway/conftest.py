import pytest

from tests.support.cluster import Cluster
from tests.support.teams import SECRET, Receiver

TEAMS = """
[boss]
keys = ["boss-key"]
admin = true

[plain]
keys = ["plain-key", "plain-key-2"]

[counted]
keys = ["counted-key"]

[paged]
keys = ["paged-key"]

[narrow]
keys = ["narrow-key"]
models = ["tiny", "small"]
max_priority = "normal"

[elsewhere]
keys = ["elsewhere-key"]
models = ["other"]

[rated]
keys = ["rated-key"]
requests_per_minute = 3
per_user.requests_per_minute = 2

[open]
keys = ["open-key"]
max_open = 3
per_user.max_open = 2

[budget]
keys = ["budget-key"]
tokens_per_day = 30
per_user.tokens_per_day = 10

[hooked]
keys = ["hooked-key"]
webhook = {{ url = "{url}/hooked?sig=a%2Fb%3D", secret = "{secret}" }}

[stuck]
keys = ["stuck-key"]
webhook = {{ url = "{url}/stuck", secret = "{secret}" }}
"""


@pytest.fixture(scope="session")
def _standing_teams(tmp_path_factory, model_folder):
    with Cluster(tmp_path_factory.mktemp("teams"), model_folder()) as pool, Receiver() as receiver:
        pool.receiver, pool.keys_file = receiver, pool.folder / "keys.toml"
        pool.keys_text = TEAMS.format(url=receiver.url, secret=SECRET)
        pool.keys_file.write_text(pool.keys_text)
        settings = {"keys_file": pool.keys_file, "api_keys": "env:env-key", "log_format": "json"}
        pool.gateways = [pool.add_gateway(**settings, log_level="debug") for _ in range(2)]
        pool.gateway = pool.gateways[0]
        pool.worker = pool.add_worker(log_format="json")
        yield pool


@pytest.fixture
def teams(_standing_teams):
    """Two gateways with a keys file, and a worker. No test may get a secret into their logs."""
    yield _standing_teams
    _standing_teams.clear()
    for process in (*_standing_teams.gateways, _standing_teams.worker):
        assert not [each for each in ("-key", "eyJ", "@@", SECRET) if each in process.output]
    assert not any("Traceback" in gateway.output for gateway in _standing_teams.gateways)
