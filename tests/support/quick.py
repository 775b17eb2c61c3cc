"""`pytest --quick` runs the tests that start no process.

A test is left out when one of its fixtures goes to start a process, or when it is marked `process`
or `needs` a program. Any other test that starts a process fails. The one exception is the small
process that checks replies against their schemas, which all tests share.
"""

import sys

import pytest

from tests.support.tools import NEEDS_PROGRAM

_STARTS = {
    "subprocess.Popen",
    "os.system",
    "os.fork",
    "os.forkpty",
    "os.posix_spawn",
    NEEDS_PROGRAM,
}
_VALIDATOR = "constraints.validator"
_UNMARKED = "this test starts a process: mark it with @pytest.mark.process"
LEFT_OUT = "left out"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that start no process")


def pytest_configure(config):
    config.addinivalue_line("markers", "process: starts one itself, so --quick leaves it out")
    if config.option.quick:
        config.pluginmanager.register(Quick())


class Quick:
    def __init__(self):
        self._phase, self._has_started = None, False
        sys.addaudithook(self._audit)

    def _audit(self, event, arguments):
        if event in _STARTS and _VALIDATOR not in str(arguments):
            if self._phase == "setup":
                pytest.skip(LEFT_OUT)
            if self._phase == "call":
                self._has_started = True  # on another thread, the error may never reach the test
                raise PermissionError(_UNMARKED)

    def _during(self, phase):
        self._phase = phase
        try:
            return (yield)
        finally:
            self._phase = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item):
        if item.get_closest_marker("process"):
            item.add_marker(pytest.mark.skip(LEFT_OUT))
        return (yield from self._during("setup"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        self._has_started = False
        result = yield from self._during("call")
        if self._has_started:
            pytest.fail(_UNMARKED)
        return result

    def pytest_report_teststatus(self, report):
        if report.skipped and LEFT_OUT in str(report.longrepr):
            return LEFT_OUT, "", ""
        return None
