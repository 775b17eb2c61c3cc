"""`tokenwire retire`: takes a cell out of a pool, with no request failed and no usage lost."""

import time

from tokenwire.bus import keys
from tokenwire.bus.accounts import moving
from tokenwire.bus.accounts.unfinished import STATES
from tokenwire.bus.server.connection import check_cells, check_redis
from tokenwire.bus.server.failures import FAILURES
from tokenwire.bus.worker import WorkerBus
from tokenwire.errors import SetupError, TokenwireError
from tokenwire.settings import GatewaySettings
from tokenwire.settings.redis_url import RedisUrl

_NOTICE_SECONDS = 3  # until every gateway knows, and the calls that were under way have arrived
_POLL_INTERVAL = 0.25
_RETIRED = TokenwireError("unavailable", "the part of the pool that had this reply was retired")


def retire(settings: GatewaySettings, name: str, grace: float, undo: bool) -> None:
    urls = {RedisUrl.parse(url).name: url for url in settings.redis_urls}
    if name not in urls:
        raise SetupError(f"no cell has that name; --redis-url lists {', '.join(urls)}")
    check_redis(urls[name])
    check_cells(settings.redis_urls)
    others = {each: WorkerBus(url) for each, url in urls.items()}
    cell = others.pop(name)
    try:
        if undo and moving.unfinished_move(cell):
            raise SetupError("some of its usage is on its way; retire it again first")
        if undo:
            cell.redis.delete(keys.RETIRED)
            print(f"{name} takes new work again.")
            return
        _heir(cell, others)
        moving.close(cell)
        print(f"{name} takes no new work. Waiting for its replies to end...", flush=True)
        ended = _wait_until_empty(cell, grace)
        heir = _heir(cell, others)
        moving.move(cell, others[heir], heir)
        if others[heir].redis.exists(keys.RETIRED):
            raise SetupError(f"its usage is in {heir}, which is retired too; retire that again")
    except FAILURES as error:
        raise TokenwireError("unavailable", f"a cell failed ({error}); run this again") from None
    print(f"Its usage and webhooks are in {heir}. Replies that had to be ended: {ended}.")
    print("Stop its workers, take it off the gateways' lists, and then stop its Redis.")


def _heir(cell: WorkerBus, others: dict[str, WorkerBus]) -> str:
    """The cell to move into. Refuses if the pool can't do without `cell`."""
    staying = {name: bus for name, bus in others.items() if not bus.redis.exists(keys.RETIRED)}
    if not staying:
        raise SetupError("no other cell would be left; give --redis-url for each of the pool's")
    if lost := _models(cell).difference(*map(_models, staying.values())):
        raise SetupError(f"no other cell serves {min(lost)}; serve it there, or stop its workers")
    heir = moving.unfinished_move(cell) or min(staying)
    if heir not in others:
        raise SetupError(f"some of its usage is on its way to {heir}; list that cell too")
    return heir


def _models(cell: WorkerBus) -> set[str]:
    return {worker.model for worker in cell.workers() if worker.alive}


def _wait_until_empty(cell: WorkerBus, grace: float) -> int:
    """Ends what has been paused, or had no worker, for `grace` seconds. Returns how many."""
    time.sleep(_NOTICE_SECONDS)
    ended, idle_since = 0, dict[str, float]()
    while True:
        jobs, more = cell.run("accounts/unfinished", prefix="", states=STATES, limit=500)
        if not (jobs or more):
            return ended
        served, now = _models(cell), time.monotonic()
        idle = (
            entry for entry, _, _, model, *_ in jobs if "paused " in entry or model not in served
        )
        idle_since = {entry: idle_since.get(entry, now) for entry in idle}
        for entry, since in idle_since.items():
            if now - since >= grace:
                cell.fail(entry.partition(" ")[2], _RETIRED)
                ended += 1
        time.sleep(_POLL_INTERVAL)
