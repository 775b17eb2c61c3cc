"""The settings of a worker whose engine is another server."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from tokenwire.settings.base import Settings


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
        if parts.username or parts.query:
            raise ValueError("must hold no credentials or query; set TOKENWIRE_UPSTREAM_API_KEY")
        # People paste the base URL that they give to OpenAI's SDK.
        return url.rstrip("/").removesuffix("/v1")
