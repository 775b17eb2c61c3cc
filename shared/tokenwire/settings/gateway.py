"""The settings of `tokenwire gateway`."""

import re
from pathlib import Path

from pydantic import Field, field_validator

from tokenwire.errors import SetupError
from tokenwire.listening import is_loopback
from tokenwire.settings.base import CommaList, Count, Port, Seconds, ServiceSettings

KEY_PATTERN = r"[!-~]+"


class GatewaySettings(ServiceSettings):
    """Where a gateway listens, whom it lets in, and within what limits."""

    takes_cells = True

    host: str = "127.0.0.1"
    port: Port = 8000
    processes: Count = 1
    retention: Seconds = 600
    background_retention: Seconds = 86_400
    timeout: Seconds = 3600
    send_timeout: Seconds = 30
    drain_timeout: Seconds = 25
    api_keys: CommaList = Field([], repr=False)
    keys_file: Path | None = None
    allow_anonymous: bool = False
    allowed_hosts: CommaList = Field([])
    cors_origins: CommaList = Field([])
    max_queue: Count = 1024
    max_open_per_owner: Count | None = None
    requests_per_minute: Count | None = None
    expected_models: CommaList = Field([])
    usage_days: int = Field(90, ge=1, le=3660)
    webhook_timeout: Seconds = 3600

    @field_validator("allowed_hosts")
    @classmethod
    def _are_hosts(cls, hosts: list[str]) -> list[str]:
        if any("/" in host for host in hosts):
            raise ValueError("each must be a bare name, such as api.example.com")
        return hosts

    @field_validator("api_keys")
    @classmethod
    def _are_named_keys(cls, entries: list[str]) -> list[str]:
        pairs = [[part.strip() for part in entry.split(":", 1)] for entry in entries]
        for number, pair in enumerate(pairs, 1):
            if len(pair) < 2 or not pair[0] or not re.fullmatch(KEY_PATTERN, pair[1]):
                raise ValueError(f"entry {number} must be name:key, the key in ASCII with no space")
            if re.search(r";\S+:", pair[1]):
                raise ValueError("separate entries with commas")
        if len({key for _, key in pairs}) < len(pairs):
            raise ValueError("two entries have the same key")
        return [":".join(pair) for pair in pairs]

    @field_validator("cors_origins")
    @classmethod
    def _are_origins(cls, given: list[str]) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in given]
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin) for origin in origins):
            raise ValueError("each must be * or look like https://app.example.com")
        # A browser leaves the default port out.
        return [re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", each) for each in origins]

    @property
    def requires_keys(self) -> bool:
        return bool(self.api_keys or self.keys_file)

    def retention_for(self, background: bool) -> float:
        return self.background_retention if background else self.retention

    def check_exposure(self) -> None:
        if not (self.requires_keys or self.allow_anonymous or is_loopback(self.host)):
            raise SetupError(
                f"--host {self.host} would let anyone in: set TOKENWIRE_API_KEYS=name:key, "
                "or give --allow-anonymous"
            )
