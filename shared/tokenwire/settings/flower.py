"""The settings of `tokenwire flower`."""

from pydantic import Field

from tokenwire.settings.base import Port, ServiceSettings


class FlowerSettings(ServiceSettings):
    flower_host: str = "127.0.0.1"
    flower_port: Port = 5555
    flower_auth: str | None = Field(None, pattern=r"^[^:,]+:[^,]+$", repr=False)
