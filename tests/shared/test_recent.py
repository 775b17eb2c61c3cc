"""The cache of what recent requests have had worked out."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenwire.recent import Recent


def test_the_cache_keeps_the_recently_used_within_its_bound():
    recent = Recent(6, len)
    for key in "abc":
        recent.keep(key, key * 3)
        recent.find("a")
    assert [recent.find(key) for key in "abc"] == ["aaa", None, "ccc"]


def test_a_value_is_made_once_and_holds_up_no_other_key():
    recent, made, begun, go_on = Recent(6, len), [], threading.Event(), threading.Event()

    def make():
        made.append(1)
        begun.set()
        assert go_on.wait(30)
        return "a"

    with ThreadPoolExecutor(4) as threads:
        waiting = [threads.submit(recent.get, "slow", make) for _ in range(4)]
        assert begun.wait(30)
        assert recent.get("quick", lambda: "b") == "b"
        go_on.set()
    assert ([each.result() for each in waiting], made) == (["a"] * 4, [1])


def test_a_failure_is_not_kept():
    recent = Recent(6, len)
    with pytest.raises(ZeroDivisionError):
        recent.get("key", lambda: 1 / 0)
    assert recent.get("key", lambda: "a") == "a"
