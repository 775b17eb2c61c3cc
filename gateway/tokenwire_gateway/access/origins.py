"""Keeps foreign web pages from driving a gateway that a browser can reach."""

import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import Scope

from tokenwire.errors import TokenwireError
from tokenwire.listening import is_loopback
from tokenwire.settings import GatewaySettings

_PROBES = ("/health", "/ready")


def origin_error(scope: Scope, settings: GatewaySettings) -> TokenwireError | None:
    """Why a request is refused for its Host or Origin header, if it is."""
    headers = Headers(scope=scope)
    host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
    if scope["path"] not in _PROBES and not _is_allowed_host(host, settings):
        message = f"the host {host[:100]!r} is not in TOKENWIRE_ALLOWED_HOSTS"
        return TokenwireError("forbidden", message)
    cross_origin = origin and origin.partition("://")[2] != host
    allowed = origin in settings.cors_origins or "*" in settings.cors_origins
    if cross_origin and not allowed and scope["path"].startswith(("/v1/", "/v2/")):
        message = f"the origin {origin[:100]!r} is not in TOKENWIRE_CORS_ORIGINS"
        return TokenwireError("forbidden", message)
    return None


def _is_allowed_host(host: str, settings: GatewaySettings) -> bool:
    """A page can point its own DNS name at this machine, and so pass as being of its origin."""
    allowed = {each.lower() for each in settings.allowed_hosts}
    if settings.requires_keys and not allowed:
        return True  # such a page has no key
    name = re.sub(r":\d+$", "", host).strip("[]")
    if not host or is_loopback(name) or allowed & {name, host, "*"}:
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
