"""The configured API keys: those of `api_keys`, and those of a file that may change."""

import asyncio
import hashlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tokenwire.bus.server.failures import carrying_on
from tokenwire.errors import SetupError
from tokenwire.settings import GatewaySettings
from tokenwire.settings.toml import read_toml
from tokenwire_gateway.access import keys_file, tokens
from tokenwire_gateway.access.caller import ApiKey, Caller, unauthorized
from tokenwire_gateway.access.policy import Policy, Webhook

RELOAD_INTERVAL = 1.0
_HASHES_AT_START = 4  # at once; each takes 16 MiB

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    name: str
    key: str
    policy: Policy


class Authenticator:
    """Finds the caller behind an API key, or behind a token minted from one."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.requires_keys = settings.requires_keys
        self.file_error: str | None = None  # why the keys file's content is not in force
        self.webhooks: dict[str, Webhook] = {}  # by key's name
        self._settings = settings
        self._anonymous = Caller(ApiKey(settings))
        # By digest, so that the time of a look-up says nothing about a key.
        self._keys: dict[bytes, ApiKey] = {}
        path = settings.keys_file
        self._in_force = read_toml(path) if path else ""
        self._apply(self._entries(keys_file.parse(path, self._in_force) if path else {}))
        with ThreadPoolExecutor(_HASHES_AT_START) as threads:
            list(threads.map(tokens.signing_key_of, self._keys.values()))

    def identify(self, credential: str | None) -> Caller:
        if not self.requires_keys:
            return self._anonymous
        if not credential:
            raise unauthorized("send an API key or a token as `Authorization: Bearer ...`")
        if key := self._keys.get(_digest(credential)):
            return Caller(key).noted()
        return tokens.verify(credential, self._keys.values()).noted()

    async def reload_forever(self, path: Path) -> None:
        """Follow the file by its content, which also sees a symlink being swapped."""
        while True:
            with carrying_on("following the keys file"):
                await self._follow(path)
            self.file_error = f"{path}: could not be applied"
            await asyncio.sleep(RELOAD_INTERVAL)

    async def _follow(self, path: Path) -> None:
        previous = None
        while True:
            try:
                text = await asyncio.to_thread(read_toml, path)
                # The start of a file that is being written may well parse, so it must hold still.
                settled, previous = text == previous, text
                if settled:
                    await self._reload(path, text)
            except SetupError as error:
                if str(error) != self.file_error:
                    log.error("keeping the last good keys: %s", error)
                self.file_error = str(error)
            # Hashing hundreds of new keys takes seconds, for which no change should wait.
            next_look = time.monotonic() + RELOAD_INTERVAL
            for key in self._keys.values():
                if key.signing_key is None and time.monotonic() < next_look:
                    await asyncio.to_thread(tokens.signing_key_of, key)
            await asyncio.sleep(next_look - time.monotonic())

    async def _reload(self, path: Path, text: str) -> None:
        if text != self._in_force:
            tables = await asyncio.to_thread(keys_file.parse, path, text)
            self._apply(self._entries(tables))
            log.info("read %s: %d names", path, len(tables))
        self._in_force, self.file_error = text, None

    def _entries(self, tables: dict[str, keys_file.Table]) -> dict[bytes, _Entry]:
        entries, path = {}, self._settings.keys_file
        for name, key in (entry.split(":", 1) for entry in self._settings.api_keys):
            if name in tables:
                raise SetupError(f"{path}: [{name}] is also a name in TOKENWIRE_API_KEYS")
            entries[_digest(key)] = _Entry(name, key, Policy())
        for name, table in tables.items():
            for key in table.keys:
                if other := entries.get(_digest(key)):
                    raise SetupError(f"{path}: [{name}] repeats a key of {other.name}")
                entries[_digest(key)] = _Entry(name, key, table)
        return entries

    def _apply(self, entries: dict[bytes, _Entry]) -> None:
        for digest, key in list(self._keys.items()):
            if digest in entries and entries[digest].name == key.name:
                key.policy = entries[digest].policy
            else:
                self._keys.pop(digest).revoked.set()
        for digest in entries.keys() - self._keys.keys():
            self._keys[digest] = ApiKey(self._settings, *entries[digest])
        self.webhooks = {e.name: e.policy.webhook for e in entries.values() if e.policy.webhook}


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
