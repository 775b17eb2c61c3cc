"""The forms of `redis_url`."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

_SENTINEL_PORT = 26379
_FORMS = (
    "must look like redis://[:password@]host:port/0, rediss://, unix:///path?db=0 "
    "or redis+sentinel://[:password@]host:port[,host:port]/NAME/0"
)


@dataclass(frozen=True, repr=False)
class RedisUrl:
    """A checked URL, with what only Sentinel needs taken out of it."""

    direct: str  # as redis-py reads it. Under Sentinel, its host stands for the primary's.
    place: str  # for messages: it holds no password
    database: int
    sentinels: tuple[tuple[str, int], ...] = ()
    primary_name: str = ""
    sentinel_username: str | None = None
    sentinel_password: str | None = None

    @property
    def name(self) -> str:
        """As a cell."""
        return f"{self.place}/{self.database}"

    @classmethod
    def parse(cls, url: str) -> "RedisUrl":
        """Raises a `ValueError` that doesn't repeat the URL."""
        match = re.fullmatch(r"(\w+(?:\+\w+)?)://([^/?#]*@)?([^/?#@]*)([^?#]*)(?:\?([^#]*))?", url)
        if not match:
            raise ValueError(_FORMS)
        scheme, login, hosts, path, query = match.groups("")
        scheme, options = scheme.lower(), dict(parse_qsl(query))
        if scheme == "unix" and not hosts and path.strip("/"):
            return cls(url, unquote(path), _database(options.get("db", "")))
        if scheme in ("redis", "rediss"):
            _address(hosts)
            return cls(url, hosts, _database(options.get("db", path.strip("/"))))
        if scheme not in ("redis+sentinel", "rediss+sentinel"):
            raise ValueError(_FORMS)
        sentinels = tuple(map(_address, hosts.split(",")))
        name, _, number = path.strip("/").partition("/")
        if not name:
            raise ValueError("must name the primary: redis+sentinel://host:port/NAME")
        database = _database(options.pop("db", number))
        username, password = (
            options.pop(f"sentinel_{part}", None) for part in ("username", "password")
        )
        direct = f"{scheme.partition('+')[0]}://{login}primary/{database}?{urlencode(options)}"
        return cls(
            direct, f"{hosts}/{name}", database, sentinels, unquote(name), username, password
        )


def split_urls(text: str) -> list[str]:
    """At spaces, but not at those in a list of sentinels. A comma before one is forgiven."""
    return re.split(r",?\s+(?=[\w+]+://)", text.strip())


def _address(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and parts.port != 0:
            return parts.hostname, parts.port or _SENTINEL_PORT
    except ValueError:
        pass
    raise ValueError(_FORMS)


def _database(text: str) -> int:
    if not re.fullmatch("[0-9]*", text):
        raise ValueError("must have a number for its database, as in redis://host:6379/0")
    return int(text or 0)
