"""What the settings of all roles have in common."""

import os
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tokenwire import limits
from tokenwire.settings.redis_url import RedisUrl, split_urls

PREFIX = "TOKENWIRE_"


def split_commas(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # People put quotes around single items, too.
    return [item for part in value.split(",") if (item := part.strip().strip("\"'").strip())]


def _join_spaces(value: Any) -> Any:
    return " ".join(value) if isinstance(value, list) else value


CommaList = Annotated[list[str], NoDecode, BeforeValidator(split_commas)]
Port = Annotated[int, Field(ge=1, le=65535)]
Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, le=limits.TIMEOUT_SECONDS)]


class Settings(BaseSettings):
    """Reads its fields from the environment. One with `repr=False` is a secret, and never shown."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
        str_strip_whitespace=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _unquote(cls, given: dict[str, Any]) -> dict[str, Any]:
        """`docker run --env-file` passes a line's quotes on."""
        return {
            name: re.sub(r"""^\s*(["'])([^"']*)\1\s*$""", r"\2", value)
            if isinstance(value, str)
            else value
            for name, value in given.items()
        }

    def environment(self, **overrides: object) -> dict[str, str]:
        """The environment in which a child process loads these same settings."""
        environment = dict(os.environ)
        for name, value in (self.model_dump(exclude_unset=True) | overrides).items():
            if value is not None:
                text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
                environment[PREFIX + name.upper()] = text
        return environment


class ServiceSettings(Settings):
    """For every process that connects to Redis."""

    takes_cells: ClassVar[bool] = False  # whether `redis_url` may list several

    redis_url: Annotated[str | None, BeforeValidator(_join_spaces)] = Field(None, repr=False)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    outage_timeout: Seconds = 30

    @field_validator("log_level", "log_format", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        word = value.strip().lower() if isinstance(value, str) else value
        return "warning" if word == "warn" else word

    @field_validator("redis_url")
    @classmethod
    def _are_redis_urls(cls, urls: str | None) -> str | None:
        names = [RedisUrl.parse(url).name for url in split_urls(urls)] if urls is not None else []
        if len(names) > 1 and not cls.takes_cells:
            raise ValueError("only `tokenwire gateway` takes several; give the URL of one cell")
        if len(set(names)) < len(names):
            raise ValueError(f"{max(names, key=names.count)} is listed twice")
        return urls

    @property
    def redis(self) -> str:
        return self.redis_url or "redis://127.0.0.1:6379/0"

    @property
    def redis_urls(self) -> list[str]:
        return split_urls(self.redis)
