"""The commands, run in this process, which spares each its start."""

import io
import os
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from tests.support.cluster import environment
from tokenwire.cli.main import main


class Ran(NamedTuple):
    code: object
    out: str
    err: str


def tokenwire(*arguments, **settings):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["tokenwire", *map(str, arguments)]),
        mock.patch.dict(os.environ, environment(**settings), clear=True),
        mock.patch.object(signal, "signal"),  # `up` would take the tests' Ctrl-C
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ending:
            return Ran(ending.code, out.getvalue(), err.getvalue())
