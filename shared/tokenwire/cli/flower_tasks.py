"""Makes Flower's tasks and buttons true of the pool. Celery's events alone don't."""

import time
from typing import Any

from celery import Celery
from celery.app.control import Control

from tokenwire.bus import keys
from tokenwire.bus.server.failures import Outage
from tokenwire.bus.tasks.queues import address_of
from tokenwire.bus.worker import WorkerBus

REVIEW_MS = 1000
_FIXED_SLOTS = "a worker's slots are its max_batch; start another worker, or restart this one"
_OWN_QUEUE = "a worker takes its own queue, and no other; shut the worker down instead"
_REFUSED = dict.fromkeys(("pool_grow", "pool_shrink", "pool_restart", "autoscale"), _FIXED_SLOTS)
_REFUSED |= dict.fromkeys(("add_consumer", "cancel_consumer"), _OWN_QUEUE)
# By state: the event that leads to it, and the result to show.
_EVENTS = {
    "STARTED": ("task-started", None),
    "RETRY": ("task-retried", "its worker has lost it; the generation goes on in another task"),
    "LOST": ("task-lost", "its worker was lost, or the news of its end"),
}


class Controls(Control):  # type: ignore[misc]
    """What Flower's buttons do."""

    def __init__(self, app: Celery, bus: WorkerBus) -> None:
        super().__init__(app)
        self._bus = bus

    def revoke(self, task_id: str, **options: Any) -> Any:
        """The task may be over, or its worker dead, while its generation goes on."""
        self._bus.stop(address_of(task_id))
        return super().revoke(task_id, **options)

    def broadcast(self, command: str, *arguments: Any, **options: Any) -> Any:
        if command in _REFUSED:
            return [{worker: {"error": _REFUSED[command]}} for worker in options["destination"]]
        return super().broadcast(command, *arguments, **options)


class Reviewer:
    """Compares the tasks that Flower takes to be open with their generations' records."""

    def __init__(self, flower: Any, bus: WorkerBus) -> None:
        self._flower, self._bus = flower, bus
        self._outage = Outage("Flower's review of tasks")
        self._last: dict[str, str] = {}

    async def review(self) -> None:
        state = self._flower.events.state
        # `data`, since a look through `tasks` would count as a use of each.
        tasks = [
            t for t in state.tasks.data.values() if t.state in ("RECEIVED", "STARTED", "RETRY")
        ]
        tasks.sort(key=lambda task: task.received or task.started or 0)
        places = [(task.uuid, task.worker.hostname) for task in tasks]
        found = await self._flower.io_loop.run_in_executor(None, self._states, places)
        for task in tasks:
            # Only what two reviews agree on, since the task's own event may be on its way.
            actual = found.get(task.uuid)
            is_news = task.state != actual and (task.state, actual) != ("RECEIVED", "STARTED")
            if actual and is_news and actual == self._last.get(task.uuid) and not task.ready:
                kind, result = _EVENTS[actual]
                event = {"type": kind, "uuid": task.uuid, "hostname": task.worker.hostname}
                # With no `local_received`, Celery doesn't take it as a sign of the worker's life.
                times = {"timestamp": time.time(), "local_received": None, "clock": task.clock}
                state.event(event | times | {"result": result})
        self._last = found

    def _states(self, places: list[tuple[str, str]]) -> dict[str, str]:
        """For tasks and their workers, oldest first. Empty while Redis is away."""
        states: dict[str, str] = {}
        with self._outage, self._bus.redis.pipeline(False) as pipeline:
            hosts = {w.id: f"tokenwire@{w.name}" for w in self._bus.workers() if w.alive}
            for task_id, _ in places:
                pipeline.hmget(keys.RECORD + address_of(task_id), ["state", "holder", "reserved"])
            # A worker that was restarted has the name of the one that it replaces.
            newest = {(address_of(task_id), host): task_id for task_id, host in places}
            for (task_id, host), (state, *members) in zip(places, pipeline.execute(), strict=True):
                holders = [hosts.get(member.partition("\n")[0]) for member in members if member]
                if state in (None, "done"):
                    states[task_id] = "LOST"
                else:
                    is_live = host in holders and newest[address_of(task_id), host] == task_id
                    states[task_id] = "STARTED" if is_live and state != "paused" else "RETRY"
        return states
