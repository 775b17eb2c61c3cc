import pytest

from tokenwire.bus.messages import WorkerInfo
from tokenwire_gateway.streams.pool import _models_called


def worker(model, *aliases, alive=True):
    return WorkerInfo.model_construct(model=model, aliases=list(aliases), alive=alive)


@pytest.mark.parametrize(
    ("name", "workers", "models"),
    [
        ("opus[1m]", [worker("a", "opus[1m]")], ["a"]),
        ("opus-4[1m]", [worker("a", "*[1m]"), worker("b", "opus-4")], ["a"]),
        ("opus1", [worker("a", "opus[1m]", "opus?")], []),
        ("chat", [worker("chat"), worker("v2", "chat")], ["chat"]),
        ("chat", [worker("chat", alive=False), worker("v2", "chat")], ["v2"]),
        ("chat", [worker("chat", alive=False), worker("other", "*")], ["chat"]),
        ("chat", [worker("v1", "chat", alive=False), worker("v2", "chat")], ["v2"]),
    ],
)
def test_the_models_that_a_name_stands_for(name, workers, models):
    assert _models_called(name, workers) == models
