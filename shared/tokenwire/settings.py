"""Every setting: a flag, else a TOKENWIRE_* variable, else a line in `.env`, else the default."""

import difflib
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from dotenv.parser import parse_stream
from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tokenwire import limits
from tokenwire.errors import SetupError
from tokenwire.listening import is_loopback

PREFIX = "TOKENWIRE_"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_URL = "http://127.0.0.1:8000"
_SECRET = {"redis_url", "api_key", "api_keys", "flower_auth"}


def _split_commas(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # People put quotes around single items, too.
    return [item for part in value.split(",") if (item := part.strip().strip("\"'").strip())]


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
    log_format: Literal["text", "json"] = "text"

    url: str = DEFAULT_URL
    api_key: str | None = Field(None, repr=False)

    workers: Count = 1
    flower: bool = False

    flower_host: str = "127.0.0.1"
    flower_port: Port = 5555
    flower_auth: str | None = Field(None, pattern=r"^[^:,]+:[^,]+$", repr=False)

    host: str = "127.0.0.1"
    port: Port = 8000
    retention: Seconds = 600
    timeout: Seconds = 3600
    send_timeout: Seconds = 30
    outage_timeout: Seconds = 30
    drain_timeout: Seconds = 25
    api_keys: CommaList = Field([], repr=False)
    allow_anonymous: bool = False
    allowed_hosts: CommaList = []
    cors_origins: CommaList = []
    max_queue: Count = 1024
    max_open_per_owner: Count | None = None
    requests_per_minute: Count | None = None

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
    gpu_locks: Path | None = None
    health_file: Path | None = None
    diffusion: Literal["auto", "full", "block-causal"] = "auto"
    stock_model: str | None = None
    mask_id: Annotated[int, Field(ge=0)] | None = None
    shift_logits: bool | None = None
    block_size: Count | None = None
    threshold: Annotated[float, Field(ge=0)] = 0.9
    look_ahead: Annotated[int, Field(ge=0)] | None = None
    block_cache: bool = True
    pass_tokens: Count | None = None
    # Set by `up`: this worker's index, and how many workers share the machine.
    place: Annotated[tuple[int, int], NoDecode, BeforeValidator(_split_commas)] = (0, 1)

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

    @field_validator("allowed_hosts")
    @classmethod
    def _are_hosts(cls, hosts: list[str]) -> list[str]:
        if any("/" in host for host in hosts):
            raise ValueError("each must be a bare name, such as api.example.com")
        return hosts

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

    @field_validator("api_keys")
    @classmethod
    def _are_named_keys(cls, entries: list[str]) -> list[str]:
        pairs = [[part.strip() for part in entry.split(":", 1)] for entry in entries]
        for number, pair in enumerate(pairs, 1):
            if len(pair) < 2 or not pair[0] or not re.fullmatch(r"[!-~]+", pair[1]):
                raise ValueError(f"entry {number} must be name:key, the key in ASCII with no space")
            if re.search(r";\S+:", pair[1]):
                raise ValueError("separate entries with commas")
        if len({key for _, key in pairs}) < len(pairs):
            raise ValueError("two entries have the same key")
        return [":".join(pair) for pair in pairs]

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        if key and not re.fullmatch(r"[!-~]+", key):
            raise ValueError("must be ASCII with no space")
        return key

    @field_validator("cors_origins")
    @classmethod
    def _are_origins(cls, given: list[str]) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in given]
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin) for origin in origins):
            raise ValueError("each must be * or look like https://app.example.com")
        # A browser leaves the default port out.
        return [re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", each) for each in origins]

    def check_exposure(self) -> None:
        if not (self.api_keys or self.allow_anonymous or is_loopback(self.host)):
            raise SetupError(
                f"--host {self.host} would let anyone in: set TOKENWIRE_API_KEYS=name:key, "
                "or give --allow-anonymous"
            )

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
        _check_env_file()
        return Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        source = "--" + name.replace("_", "-") if name in given else PREFIX + name.upper()
        value = "" if name in _SECRET else f", got {first['input']!r}"
        raise SetupError(f"{source}: {first['msg'].removeprefix('Value error, ')}{value}") from None
    except OSError as error:
        raise SetupError(f".env: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(".env: not UTF-8 text; save it as UTF-8") from None


def misspelt_variables() -> list[str]:
    """Only worth a warning: Kubernetes makes up such names for a service called tokenwire."""
    names = (name.upper() for name in os.environ)
    return [hint for name in names if name.startswith(PREFIX) and (hint := _misspelling(name))]


def _misspelling(name: str) -> str | None:
    known = [PREFIX + field.upper() for field in Settings.model_fields]
    (closest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
    return None if name == closest else f"{name} is no setting; did you mean {closest}?"


def _check_env_file() -> None:
    """dotenv skips what it can't use, which could leave a gateway without its keys."""
    if not Path(".env").is_file():
        return
    with open(".env", encoding="utf-8-sig") as file:
        for entry in parse_stream(file):
            name = re.search(rf"^\s*(?:EXPORT\s+)?({PREFIX}\w*)", entry.original.string.upper())
            if name and (entry.error or entry.value is None):
                raise SetupError(f".env: write {name[1]}=value, with any quotes around all of it")
            if name and (hint := _misspelling((entry.key or "").upper())):
                raise SetupError(f".env: {hint}")
