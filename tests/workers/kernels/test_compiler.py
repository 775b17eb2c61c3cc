"""The cache of compiled kernels."""

from pathlib import Path

import numba

from tokenwire_workers import batch
from tokenwire_workers.kernels.cpu.compiler import cache_folder


def test_kernels_are_compiled_again_when_the_page_size_changes(tmp_path, monkeypatch):
    source, copy = Path(batch.__file__).read_text(), tmp_path / "batch.py"
    monkeypatch.setattr(batch, "__file__", str(copy))
    copy.write_text(source)
    assert cache_folder() == numba.config.CACHE_DIR
    copy.write_text(source.replace(f"PAGE = {batch.PAGE}", f"PAGE = {2 * batch.PAGE}"))
    assert cache_folder() != numba.config.CACHE_DIR
