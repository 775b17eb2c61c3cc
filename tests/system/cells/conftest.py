import pytest

from tests.support.cells import KEYS, Cells
from tests.support.teams import SECRET, Receiver


@pytest.fixture(scope="module")
def _standing(tmp_path_factory, model_folder):
    with Receiver() as receiver, Cells(tmp_path_factory.mktemp("cells"), model_folder()) as pool:
        pool.receiver = receiver
        pool.keys_file.write_text(KEYS.format(url=receiver.url, secret=SECRET))
        for cell in (pool, pool.add_cell(*pool.DURABLE), pool.add_cell(*pool.DURABLE)):
            cell.worker = cell.add_worker()
        pool.gateways = [pool.add_gateway(), pool.add_gateway(redis_url=pool.reversed_urls)]
        pool.gateway = pool.gateways[0]
        yield pool


@pytest.fixture
def pool(_standing):
    """Three cells with a worker each, and two gateways that list them in different orders."""
    yield _standing
    for cell in _standing.cells:
        cell.clear()
    for gateway in _standing.gateways:
        assert "Traceback" not in gateway.output
