import pytest

from tests.support.cluster import Cluster
from tests.support.timeless_pool import TimelessPool


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("bus"), None) as cluster:
        yield cluster


@pytest.fixture
def pool(bare, request):
    bare.redis.client.flushall()
    bare.redis.client.config_set("maxmemory", 0)
    pool = TimelessPool(bare, **getattr(request, "param", {}))
    yield pool
    pool.close()
    assert all(pool.redis.pttl(key) != -1 for key in pool.redis.scan_iter())
