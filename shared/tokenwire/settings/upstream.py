"""The settings of a worker whose engine is another server."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from tokenwire.errors import SetupError
from tokenwire.settings.base import PREFIX, Settings

# They are about an engine of the worker's own.
_NOT_WITH_UPSTREAM = [
    "backend",
    "cache_mb",
    "cuda_graphs",
    "device",
    "diffusion",
    "dtype",
    "gpu_locks",
    "prefill_tokens",
    "quantize",
    "split_context",
    "threads",
]
_ALSO_FLAGS = {"device", "diffusion", "quantize", "threads"}


class UpstreamSettings(Settings):
    """Where the vLLM or llama-server that decodes for a worker is."""

    upstream: str | None = Field(None, repr=False)
    upstream_api_key: str | None = Field(None, repr=False, pattern=r"^[!-~]+$")
    upstream_model: str | None = None
    upstream_fingerprint: str | None = None

    @field_validator("upstream")
    @classmethod
    def _is_http_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must look like http://host:port")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("must hold no credentials or query; set TOKENWIRE_UPSTREAM_API_KEY")
        # People paste the base URL that they give to OpenAI's SDK.
        return url.rstrip("/").removesuffix("/v1")

    def check_upstream(self) -> None:
        given = self.model_dump(exclude_defaults=True)
        if not given.get("split_context"):  # false asks nothing of an engine
            given.pop("split_context", None)
        if self.upstream and (name := next(filter(given.__contains__, _NOT_WITH_UPSTREAM), None)):
            # A flag reaches the worker as its variable, so either may have been given.
            source = (f"--{name} or " if name in _ALSO_FLAGS else "") + PREFIX + name.upper()
            raise SetupError(f"{source} has no effect with --upstream; leave it out")
        if not self.upstream and (name := next((n for n in given if "upstream" in n), None)):
            raise SetupError(f"{PREFIX}{name.upper()} needs --upstream")
