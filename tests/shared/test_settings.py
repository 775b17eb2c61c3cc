import os
import re
from pathlib import Path

import pytest

from tokenwire.errors import SetupError
from tokenwire.settings import UpSettings, load_settings, misspelt_variables

PLAIN = "TOKENWIRE_PORT=81\nTOKENWIRE_API_KEYS=ann:k1,bob:k2\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("TOKENWIRE_")]:
        monkeypatch.delenv(name)

    def load(text, encoding="utf-8", **flags):
        (tmp_path / ".env").write_bytes(text.encode(encoding))
        return load_settings(UpSettings, **flags)

    return load


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        "\ufeff" + PLAIN,
        "\n\n# ours\n" + PLAIN.replace("\n", "  \n\n") + "OTHER=1\nTOKENWIRE_HOST=",
        "TOKENWIRE_PORT='81'\nTOKENWIRE_API_KEYS=\"ann:k1,bob:k2\"",
        'TOKENWIRE_PORT=81\n# a note\nTOKENWIRE_API_KEYS="ann:k1,\n  bob:k2"',
        "export TOKENWIRE_PORT = 81 # web\nTOKENWIRE_API_KEYS= ann : k1 , bob:k2 ,",
    ],
)
def test_a_file_reads_the_same_however_it_is_typed(load, text):
    settings = load(text)
    assert (settings.port, settings.api_keys, settings.host) == (
        81,
        ["ann:k1", "bob:k2"],
        "127.0.0.1",
    )


@pytest.mark.parametrize("keys", ['"ann:k1,bob:k2"\r', "'ann:k1', 'bob:k2'", "ann:k1,\nbob:k2\n"])
def test_keys_in_a_variable(load, monkeypatch, keys):
    monkeypatch.setenv("TOKENWIRE_API_KEYS", keys)
    assert load("").api_keys == ["ann:k1", "bob:k2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TOKENWIRE_PORT=eighty", "TOKENWIRE_PORT: Input should be a valid integer, unable to parse string as an integer, got 'eighty'"),
        ("TOKENWIRE_API_KEYS=ann:k1,hunter2", "TOKENWIRE_API_KEYS: entry 2 must be name:key"),
        ("TOKENWIRE_API_KEYS=ann:hunter2,bob:hunter2", "two entries have the same key"),
        ("TOKENWIRE_API_KEYS=ann:hunter2;bob:k2", "separate entries with commas"),
        ('TOKENWIRE_API_KEYS="ann:hunter2", "bob:k2"', ".env: write TOKENWIRE_API_KEYS=value"),
        ("TOKENWIRE_API_KEYS: ann:hunter2", ".env: write TOKENWIRE_API_KEYS=value"),
        ("TOKENWIRE_API_KEYS=ann:k1,\n  bob:hunter2", ".env: write all of TOKENWIRE_API_KEYS on one line"),
        ("TOKENWIRE_API_KEYS=ann:k1, \\\nbob:hunter2==", ".env: write all of TOKENWIRE_API_KEYS on one line"),
        ("TOKENWIRE_API_KEYS=ann:k1,\r\n\r\nbob: hunter2", ".env: write all of TOKENWIRE_API_KEYS on one line"),
        ("TOKENWIRE_UPSTREAM=localhost:8080", "TOKENWIRE_UPSTREAM: must look like http://host:port"),
        ("TOKENWIRE_UPSTREAM=http://me:hunter2@host", "set TOKENWIRE_UPSTREAM_API_KEY"),
        ("TOKENWIRE_UPSTREAM=http://:hunter2@host", "set TOKENWIRE_UPSTREAM_API_KEY"),
        ("TOKENWIRE_QUANTIZE=int4", "TOKENWIRE_QUANTIZE: Input should be 'int8' or 'off', got 'int4'"),
        ("TOKENWIRE_SPECULATION=true", "TOKENWIRE_SPECULATION: Input should be 'auto' or 'off'"),
        ("TOKENWIRE_APIKEYS=ann:hunter2", "did you mean TOKENWIRE_API_KEYS?"),
        ("TOKENWIRE_REDIS_URL=:hunter2@host", "TOKENWIRE_REDIS_URL: must look like redis://"),
        ("TOKENWIRE_CORS_ORIGINS=app.example.com", "TOKENWIRE_CORS_ORIGINS: each must be"),
    ],
)  # fmt: skip
def test_a_wrong_value_is_named_and_a_secret_is_not_shown(load, text, message):
    with pytest.raises(SetupError, match=re.escape(message)) as raised:
        load(text)
    assert "hunter2" not in str(raised.value)


def test_quoted_and_misspelt_variables(load, monkeypatch):
    monkeypatch.setenv("TOKENWIRE_FLOWER_AUTH", '"op:pw"')
    monkeypatch.setenv("TOKENWIRE_PROT", "81")
    assert load("").flower_auth == "op:pw"
    assert misspelt_variables() == ["TOKENWIRE_PROT is no setting; did you mean TOKENWIRE_PORT?"]


def test_the_links_that_kubernetes_adds_for_a_service_are_ignored(load, monkeypatch):
    links = {
        "PORT": "tcp://10.0.0.1:80",
        "FLOWER_PORT": "tcp://10.0.0.2:5555",
        "SERVICE_HOST": "10.0.0.1",
    }
    links |= {"PORT_80_TCP_ADDR": "10.0.0.1", "GATEWAY_SERVICE_PORT_HTTP": "80"}
    for name, value in links.items():
        monkeypatch.setenv(f"TOKENWIRE_{name}", value)
    settings = load(PLAIN)
    assert (settings.port, settings.flower_port, misspelt_variables()) == (81, 5555, [])


def test_the_variables_of_libraries_are_passed_on(load, monkeypatch):
    monkeypatch.setattr(os, "environ", {"OTEL_SERVICE_NAME": "set"})
    environment = load("HF_TOKEN='hf_1'\r\nOTEL_SERVICE_NAME=file\nOTHER=1").environment()
    assert environment == {"HF_TOKEN": "hf_1", "OTEL_SERVICE_NAME": "set"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TOKENWIRE_UPSTREAM=http://host\nTOKENWIRE_THREADS=2", "TOKENWIRE_THREADS has no effect with --upstream"),
        ("TOKENWIRE_UPSTREAM_API_KEY=k", "TOKENWIRE_UPSTREAM_API_KEY needs --upstream"),
    ],
)  # fmt: skip
def test_a_setting_that_an_upstream_would_ignore_is_refused(load, text, message):
    with pytest.raises(SetupError, match=message):
        load(text).check_upstream()


def test_a_file_in_utf_16(load):
    with pytest.raises(SetupError, match="save it as UTF-8"):
        load(PLAIN, "utf-16")


def test_a_flag_wins_and_a_child_gets_the_same_settings(load, monkeypatch):
    monkeypatch.setenv("TOKENWIRE_PORT", "82")
    assert load(PLAIN).port == 82
    settings = load(PLAIN, port=83, model=["a", "b"], flower=True)
    for name, value in settings.environment().items():
        monkeypatch.setenv(name, value)
    assert (load("").model_dump(), settings.port) == (settings.model_dump(), 83)


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert {name for name in UpSettings.model_fields if f"`{name}`" not in manual} == {"place"}


@pytest.mark.parametrize("off", ["off", "false"])  # Helm turns the first into the second
def test_quantize_and_speculation_are_switched_off(load, off):
    settings = load(f"TOKENWIRE_QUANTIZE={off}\nTOKENWIRE_SPECULATION={off}")
    assert (settings.quantize, settings.speculation) == ("off", "off")


def test_quantize_off_overrides_the_file_for_workers_too(load):
    settings = load("TOKENWIRE_QUANTIZE=int8", quantize="off")
    assert settings.environment()["TOKENWIRE_QUANTIZE"] == "off"
