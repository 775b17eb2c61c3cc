"""The settings of `chat`, `generate`, `status` and `bench`."""

import re

from pydantic import Field, field_validator

from tokenwire.settings.base import Settings

DEFAULT_URL = "http://127.0.0.1:8000"


class ClientSettings(Settings):
    """Which gateway to ask, and with what key."""

    url: str = DEFAULT_URL
    api_key: str | None = Field(None, repr=False)

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        if key and not re.fullmatch(r"[!-~]+", key):
            raise ValueError("must be ASCII with no space")
        return key
