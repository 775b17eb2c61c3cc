import sys
import tempfile

import pytest

from tests.support.cluster import Process, environment, wait_for
from tokenwire.cli.private_redis import private_folder

OWNER = """
import time
from tokenwire.cli.private_redis import private_folder
with private_folder() as folder:
    (folder.path / "redis.conf").touch()
    time.sleep(300)
"""


@pytest.mark.process
def test_the_folder_goes_with_its_owner_and_with_nobody_else(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    settings = environment() | {"TMPDIR": str(tmp_path)}
    owner = Process([sys.executable, "-c", OWNER], tmp_path / "log", settings)
    try:
        (config,) = owner.wait_until(lambda: list(tmp_path.glob("tokenwire-*/redis.conf")))
        (orphan := tmp_path / "tokenwire-up-orphan").mkdir()
        (orphan / "redis.conf").touch()
        with private_folder():
            assert (config.exists(), orphan.exists()) == (True, False)
    finally:
        owner.kill()
    wait_for(lambda: not list(tmp_path.glob("tokenwire-*")))
