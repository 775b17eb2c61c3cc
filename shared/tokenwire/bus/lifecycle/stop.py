"""Ends a generation, or all of a group's, before its time. Or only its thinking."""

from pydantic_core import to_json

from tokenwire.bus.server.clients import AsyncClient
from tokenwire.errors import TokenwireError


async def stop(client: AsyncClient, address: str) -> str | None:
    """The state after the stop, or None if there is no such generation."""
    state: str | None = await client.run("lifecycle/stop", address=address)
    return state


async def end_thinking(client: AsyncClient, address: str) -> str | None:
    """The state, or None if there is no such generation."""
    state: str | None = await client.run("lifecycle/end_thinking", address=address)
    return state


async def fail(client: AsyncClient, address: str, error: TokenwireError) -> None:
    failure = to_json({"code": error.code, "message": error.message}).decode()
    await client.run("lifecycle/end", address=address, error=failure, erase=False)


async def erase(client: AsyncClient, address: str) -> bool:
    """Stop it, and remove it. False if there is none."""
    return bool(await client.run("lifecycle/end", address=address, error=False, erase=True))


async def undone(client: AsyncClient, stops: list[tuple[str, str, bool]]) -> list[int]:
    """Indices of the stops that Redis has lost, of (address, when created, whether erased) each."""
    return [position - 1 for position in await client.run("lifecycle/undone", stops=stops)]
