"""Settings that are about an engine of the worker's own."""

import pytest

from tokenwire.cli.flags import FLAGS
from tokenwire.errors import SetupError
from tokenwire.settings import WorkerSettings
from tokenwire.settings.upstream import _NOT_WITH_UPSTREAM


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("name", _NOT_WITH_UPSTREAM)
def test_the_refusal_names_the_flag_too_if_there_is_one(name):
    settings = WorkerSettings.model_construct(upstream="http://engine", **{name: "given"})
    with pytest.raises(SetupError, match=f"TOKENWIRE_{name.upper()} has no effect") as refusal:
        settings.check_upstream()
    assert (f"--{name} or" in str(refusal.value)) == any(flag.name == name for flag in FLAGS)
