"""A class of settings for each role. docs/settings.md says what each setting does.

A setting is a flag, else a TOKENWIRE_* variable, else a line in `.env`, else its default.
"""

from tokenwire.settings.base import ServiceSettings, Settings
from tokenwire.settings.client import DEFAULT_URL, ClientSettings
from tokenwire.settings.flower import FlowerSettings
from tokenwire.settings.gateway import GatewaySettings
from tokenwire.settings.loading import load_settings, misspelt_variables
from tokenwire.settings.up import UpSettings
from tokenwire.settings.worker import (
    DEFAULT_MODEL,
    DiffusionSettings,
    HardwareSettings,
    WorkerSettings,
)

__all__ = [
    "DEFAULT_MODEL",
    "DEFAULT_URL",
    "ClientSettings",
    "DiffusionSettings",
    "FlowerSettings",
    "GatewaySettings",
    "HardwareSettings",
    "ServiceSettings",
    "Settings",
    "UpSettings",
    "WorkerSettings",
    "load_settings",
    "misspelt_variables",
]
