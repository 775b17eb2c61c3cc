"""The engine with no bus behind it, for a warm-up or a measurement."""

from collections.abc import Callable

from tokenwire.bus.messages import Update
from tokenwire_workers.engine.decoder import Decoder
from tokenwire_workers.engine.loop import Engine


def offline_engine(decoder: Decoder, receive: Callable[[Update], object]) -> Engine:
    """It hands each update to `receive`, and lets any failure of the model reach the caller."""

    def publish(updates: list[Update]) -> list[str]:
        for update in updates:
            receive(update)
        return [update.get("finish", "running") for update in updates]

    return Engine(decoder, publish, is_sound=lambda: False)
