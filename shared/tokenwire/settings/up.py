"""The settings of `tokenwire up`."""

from pathlib import Path

from tokenwire.settings.base import Count
from tokenwire.settings.client import ClientSettings
from tokenwire.settings.flower import FlowerSettings
from tokenwire.settings.gateway import GatewaySettings
from tokenwire.settings.worker import WorkerSettings


class UpSettings(GatewaySettings, WorkerSettings, FlowerSettings, ClientSettings):
    """`up` runs every role, so this holds every setting that there is."""

    takes_cells = False

    config: Path | None = None
    data_dir: Path | None = None
    temporary: bool = False
    workers: Count = 1
    flower: bool = False
