import subprocess
import sys

import pytest

IMPORT_ALL = """
import importlib, pkgutil, sys

for absent in ("torch", "numba", "celery"):
    sys.modules[absent] = None  # which makes its import fail
for package in ("tokenwire_workers.engine", "tokenwire_workers.text"):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        print(importlib.import_module(module.name).__name__)
import tokenwire_workers.assembly
"""


@pytest.mark.process
def test_engine_text_and_assembly_import_without_torch_numba_or_celery():
    done = subprocess.run([sys.executable, "-c", IMPORT_ALL], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"tokenwire_workers.engine.loop", "tokenwire_workers.text.pipeline"} <= set(
        done.stdout.split()
    )
