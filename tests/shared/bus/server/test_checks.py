"""A Redis that can't be used is refused at start-up, with the cause."""

import pytest

from tests.support.cluster import RedisServer
from tests.support.ports import free_port
from tests.support.sentinel import NAME, SentinelGroup
from tokenwire.bus.server.connection import check_redis, connect
from tokenwire.errors import SetupError
from tokenwire.settings.redis_url import RedisUrl


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    group = SentinelGroup(tmp_path_factory.mktemp("group"))
    yield group
    group.kill()


def refusal(url):
    with pytest.raises(SetupError) as refused:
        check_redis(url)
    assert "hunter2" not in str(refused.value)
    return str(refused.value)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("~* +@all", "ACL forbids calls such as `PUBLISH tw1:events:check a`"),
        ("~* &tw1:* +@all", "`PSUBSCRIBE tw1:celery:/0.celery.pidbox`"),
        ("~app:* &* +@all", "ACL forbids calls such as `PEXPIRE tw1:check 1`"),
        ("~* &* +@all -@stream", "`XADD"),
        ("~* &* +@all -@scripting", "no permissions to run the 'evalsha' command"),
        ("off", "invalid username-password pair"),
    ],
)
def test_an_acl_that_is_too_narrow(group, rules, cause):
    group.client.execute_command("ACL SETUSER", "ann", "reset", "on", ">hunter2", *rules.split())
    assert cause in refusal(f"redis://ann:hunter2@127.0.0.1:{group.primary.port}")


def test_a_server_of_the_wrong_kind(group, tmp_path):
    assert "read-only replica" in refusal(group.replica.url)
    assert "write redis+sentinel://" in refusal(f"redis://127.0.0.1:{group.port}")
    assert "No such master" in refusal(f"redis+sentinel://:hunter2@127.0.0.1:{group.port}/other")
    node = RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    try:
        assert "Cluster mode" in refusal(node.url)
    finally:
        node.kill()


def test_eviction_is_warned_of(group, caplog):
    check_redis(group.url)
    assert "maxmemory-policy" not in caplog.text
    group.client.config_set("maxmemory-policy", "volatile-lru")
    check_redis(group.url)
    assert "maxmemory-policy is volatile-lru" in caplog.text


def test_sentinels_that_are_down_or_have_a_password(group):
    url = (
        f"redis+sentinel://:{group.password}@127.0.0.1:{free_port()},127.0.0.1:{group.port}/{NAME}"
    )
    with connect(f"{url}/3") as client:
        assert (client.client_info()["db"], client.role()[0]) == (3, "master")
    group.sentinel_client.execute_command("ACL SETUSER", "default", f">{group.password}")
    check_redis(f"{url}/4")
    group.sentinel_client.execute_command("ACL SETUSER", "default", "resetpass", ">hunter2")
    assert "invalid username-password" in refusal(f"{url}/5")
    check_redis(f"{url}/5?sentinel_password=hunter2")


@pytest.mark.parametrize(
    ("url", "place", "database"),
    [
        ("redis://host", "host", 0),
        ("redis://ann:p%40ss@[::1]:6380/3/", "[::1]:6380", 3),
        ("redis://:p@ss@host:1/3", "host:1", 3),
        ("rediss://host:1?db=4&ssl_ca_certs=/ca.pem", "host:1", 4),
        ("unix:///run/redis.sock", "/run/redis.sock", 0),
        ("unix://:pass@/run/redis.sock?db=2", "/run/redis.sock", 2),
        ("rediss+sentinel://:pass@a,b:1/main/7", "a,b:1/main", 7),
    ],
)
def test_the_forms_of_a_url(url, place, database):
    parsed = RedisUrl.parse(url)
    assert (parsed.place, parsed.database) == (place, database)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis+sentinel://a:1", "must name the primary"),
        ("redis://host/main", "a number for its database"),
        ("redis://a:1,b:2/0", "must look like"),
        ("redis://:pa/ss@host/0", "must look like"),
        ("unix://redis.sock", "must look like"),
        ("sentinel://a:1/main", "must look like"),
    ],
)
def test_a_wrong_url(url, cause):
    with pytest.raises(ValueError, match=cause):
        RedisUrl.parse(url)
