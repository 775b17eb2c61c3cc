import sys

import pytest

# The real gateway, with one loop that starts to raise once a file exists.
FAULTY = """
import asyncio, os, runpy
from tokenwire_gateway.streams.cells.cell import Cell
from tokenwire_gateway.streams.relay import Relay

async def loop(self):
    while not os.path.exists({trigger!r}):
        await asyncio.sleep(0.01)
    raise KeyError("a scripted fault")

assert {loop}
{loop} = loop
runpy.run_module("tokenwire_gateway", run_name="__main__")
"""


@pytest.mark.parametrize(
    "loop", ["Cell.sweep_forever", "Relay.listen_forever", "Relay.watch_forever"]
)
def test_an_exception_in_a_background_loop_ends_the_gateway(system, tmp_path, loop):
    trigger = tmp_path / "trigger"
    gateway = system.add_gateway()
    gateway.kill()
    program = FAULTY.format(trigger=str(trigger), loop=loop)
    gateway.command = [sys.executable, "-c", program]
    gateway.env["TOKENWIRE_PORT"] = str(gateway.port)
    gateway.start()
    gateway.wait_until_up()
    trigger.touch()
    assert gateway.wait() == 1
    assert "a scripted fault" in gateway.output
    assert "a background loop failed" in gateway.output.splitlines()[-1]
