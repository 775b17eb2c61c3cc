"""Images, which go into Redis and out of it by plain commands: a script would copy them."""

from collections.abc import Mapping

from tokenwire.bus import keys
from tokenwire.bus.server.clients import AsyncClient, BlockingClient
from tokenwire.bus.server.failures import answer
from tokenwire.errors import TokenwireError, invalid

_UNCLAIMED_MS = 10_000  # until create.lua has tied it to its job


async def upload(client: AsyncClient, address: str, images: Mapping[str, bytes | None]) -> None:
    """`images` are by digest. One that comes from a stored conversation has no bytes."""
    for digest, data in images.items():
        if data is None:
            raise invalid("an image of the earlier turns has just been deleted", "messages")
        key, calls = _key(address, digest), client.redis.pipeline()
        calls.hset(key, "data", data)
        calls.pexpire(key, _UNCLAIMED_MS, nx=True)
        await answer(calls.execute())


async def has_image(client: AsyncClient, address: str, digest: str) -> bool:
    return bool(await answer(client.redis.exists(_key(address, digest))))


async def image(client: AsyncClient, address: str, digest: str) -> bytes | None:
    read = client.redis.execute_command("HGET", _key(address, digest), "data", NEVER_DECODE=True)
    data: bytes | None = await answer(read)
    return data


def download(client: BlockingClient, address: str, digest: str) -> bytes:
    key = _key(address, digest)
    with client.large_answers:
        data: bytes | None = client.redis.execute_command("HGET", key, "data", NEVER_DECODE=True)
    if data is None:
        raise TokenwireError("stream_lost", "Redis no longer holds an image of this request")
    return data


def _key(address: str, digest: str) -> str:
    return keys.IMAGE + keys.tenant_of(address) + digest
