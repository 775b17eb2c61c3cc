"""The pool's workers: each says that it is alive, and has its free slots filled."""

from dataclasses import dataclass

from tokenwire.bus import keys
from tokenwire.bus.messages import Task, WorkerInfo
from tokenwire.bus.server.clients import AsyncClient, BlockingClient
from tokenwire.bus.server.failures import answer, carrying_on
from tokenwire.jobs import Job, lane_of


@dataclass
class Load:
    """Of one lane."""

    slots: int
    jobs: int  # that hold a slot, or wait for one


def heartbeat(
    client: BlockingClient, info: WorkerInfo, claims: dict[str, str], job: Job = "generate"
) -> tuple[list[Task], list[str]]:
    """`claims` are addresses by fence. Returns tasks to send, and fences to hand over."""
    tasks, fences = client.run(
        "placement/heartbeat",
        info=info.model_dump_json(),
        id=lane_of(info.id, job),
        lane=lane_of(info.model, job),
        slots=info.slots_by_job[job],
        claims=claims,
    )
    return Task.each(tasks), fences


def place(client: BlockingClient, lane: str, address: str, fence: str) -> tuple[list[Task], bool]:
    """After an attempt: the tasks for the free slots, and whether that attempt was preempted."""
    tasks, preempted = client.run("placement/place", lane=lane, address=address, fence=fence)
    return Task.each(tasks), bool(preempted)


async def workers(
    client: AsyncClient, with_loads: bool
) -> tuple[list[WorkerInfo], dict[str, Load], bool]:
    """Those that are or were just alive. If asked, each lane's load, and whether it is retired."""
    rows, lanes, retired = await client.run("placement/workers", upkeep=True, with_loads=with_loads)
    found = []
    for row in rows:
        with carrying_on("a worker's heartbeat"):
            found.append(WorkerInfo.parse(*row))
    return found, {lane: Load(*load) for lane, *load in lanes}, bool(retired)


async def queue_depths(client: AsyncClient, models: list[str]) -> dict[str, int]:
    return {model: await answer(client.redis.zcard(keys.QUEUE + model)) for model in models}
