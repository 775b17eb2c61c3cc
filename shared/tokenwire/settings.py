"""Every setting: a flag, else a TOKENWIRE_* variable, else a line in `.env`, else the default."""

import os
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tokenwire import limits
from tokenwire.errors import SetupError

PREFIX = "TOKENWIRE_"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_URL = "http://127.0.0.1:8000"
_SECRET = {"redis_url"}


def _split_commas(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [item.strip() for item in value.split(",") if item.strip()]


CommaList = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]
Port = Annotated[int, Field(ge=1, le=65535)]
Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, le=limits.TIMEOUT_SECONDS)]


class Settings(BaseSettings):
    """docs/settings.md says what each one does."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
        str_strip_whitespace=True,
    )

    redis_url: str | None = Field(None, repr=False)
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    url: str = DEFAULT_URL
    api_key: str | None = Field(None, repr=False)

    workers: Count = 1

    host: str = "127.0.0.1"
    port: Port = 8000
    retention: Seconds = 600
    timeout: Seconds = 3600
    send_timeout: Seconds = 30
    outage_timeout: Seconds = 30

    model: CommaList = Field([DEFAULT_MODEL], min_length=1)
    served_name: str | None = None
    name: str | None = None
    device: str = "auto"
    backend: Literal["auto", "fused", "batched", "plain"] = "auto"
    cuda_graphs: bool = True
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    threads: Count | None = None
    max_batch: Count | None = None
    max_context: Annotated[int, Field(ge=2)] | None = None
    prefill_tokens: Count | None = None
    cache_mb: Annotated[float, Field(gt=0)] | None = None
    chat_template: str | None = None
    hang_timeout: Seconds = 120
    # Set by `up`: this worker's index, and how many workers share the machine.
    place: Annotated[tuple[int, int], NoDecode, BeforeValidator(_split_commas)] = (0, 1)

    @field_validator("redis_url")
    @classmethod
    def _is_redis_url(cls, url: str | None) -> str | None:
        if url is not None:
            try:
                parts = urlsplit(url)
                valid = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
            except ValueError:
                valid = False
            if not valid:
                raise ValueError("must look like redis://[:password@]host:port/0, or rediss://")
        return url

    @property
    def redis(self) -> str:
        return self.redis_url or "redis://127.0.0.1:6379/0"

    def environment(self, **overrides: object) -> dict[str, str]:
        """The environment in which a child process loads these same settings."""
        environment = dict(os.environ)
        for name, value in (self.model_dump(exclude_unset=True) | overrides).items():
            if value is not None:
                text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
                environment[PREFIX + name.upper()] = text
        return environment


def load_settings(**flags: Any) -> Settings:
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    try:
        return Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        source = "--" + name.replace("_", "-") if name in given else PREFIX + name.upper()
        value = "" if name in _SECRET else f", got {first['input']!r}"
        raise SetupError(f"{source}: {first['msg'].removeprefix('Value error, ')}{value}") from None
    except UnicodeDecodeError:
        raise SetupError(".env: not UTF-8 text; save it as UTF-8") from None
