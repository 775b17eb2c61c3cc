import re

import pytest

from tokenwire.errors import SetupError
from tokenwire.settings import UpSettings
from tokenwire.settings.models_file import models_of

FILE = """
[chat]
model = "org/big"
quantize = "int8"
workers = 2
aliases = ["gpt-4o", "claude-*"]

["small-0.5"]
model = "org/small"
max_batch = 2
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        (tmp_path / "pool.toml").write_bytes(text.encode(encoding))
        return models_of(UpSettings(config=tmp_path / "pool.toml", **flags))

    return load


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE.replace("\n", "\r\n")])
def test_a_table_wins_over_the_flags_and_only_for_its_model(load, text):
    models = load(text, max_batch=7)
    assert {
        name: (m.served_name, m.model, m.quantize, m.workers, m.max_batch, m.aliases)
        for name, m in models.items()
    } == {
        "chat": ("chat", ["org/big"], "int8", 2, 7, ["gpt-4o", "claude-*"]),
        "small-0.5": ("small-0.5", ["org/small"], "off", 1, 2, []),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE + "quantise = 'int8'", "[small-0.5] quantise: unknown setting; did you mean quantize?"),
        (FILE + "quantize = 'int4'", "[small-0.5] quantize: Input should be 'int8' or 'off', got 'int4'"),
        (FILE + "workers = 0", "[small-0.5] workers: Input should be greater"),
        (FILE + "port = 80", "[small-0.5] port: not a setting that a model's table can have"),
        (FILE + "aliases = 'gpt-4o'", "gpt-4o is an alias of both [chat] and [small-0.5]"),
        (FILE + "upstream = 'http://host'\nthreads = 2", "[small-0.5] --threads or TOKENWIRE_THREADS has no effect"),
        (FILE + "[chat]", "not valid TOML"),
        ("[qwen-0.6b]\nmodel = 'x'", 'needs quotes: ["qwen-0.6b"]'),
        ("[chat]\nworkers = 1", "[chat] needs model ="),
        ("[chat]\nmodel = 'a,b'", "[chat] needs model ="),
        ("model = 'x'", "model is in no table"),
        ("", "has no model"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_table(load, text, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        load(text)


def test_flags_that_are_about_one_model(load):
    with pytest.raises(SetupError, match="--model or TOKENWIRE_MODEL can't go with --config"):
        load(FILE, model=["a"])
    with pytest.raises(SetupError, match="--aliases or TOKENWIRE_ALIASES is for one model"):
        models_of(UpSettings(model=["a", "b"], aliases="gpt-4o"))
    assert list(models_of(UpSettings(model=["a", "b", "a"]))) == ["a", "b"]
    assert list(models_of(UpSettings(model=["a"], served_name="mine"))) == ["mine"]
