"""Threads for llguidance, which recurses for each link in a chain of rules or of `$ref`s."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

# To overflow a stack ends the process. The deepest grammar that fits `SCHEMA_BYTES` takes about
# 300 MB, and only the part that is used takes memory.
_STACK_BYTES = 2**30
_setting_size = threading.Lock()
_T = TypeVar("_T")


def start_with_deep_stack(work: Callable[[], object], name: str) -> None:
    with _setting_size:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=work, name=name, daemon=True).start()
        finally:
            threading.stack_size(usual)


def call_with_deep_stack(work: Callable[[], _T]) -> _T:
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    start_with_deep_stack(run, "grammar")
    return result.result()
