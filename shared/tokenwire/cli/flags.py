"""The flags of `up`, `gateway`, `worker` and `flower`. Each sets the setting of its name."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Annotated, Any, NamedTuple

import typer

from tokenwire.settings import DEFAULT_MODEL

Command = Callable[..., None]


class Flag(NamedTuple):
    """One flag, and the commands that take it."""

    name: str
    kind: Any
    commands: tuple[str, ...]
    help: str
    shown_default: str | bool = False
    panel: str | None = None
    negatable: bool = False  # a bool that also has --no-NAME

    def parameter(self) -> Parameter:
        is_switch = self.kind is bool and not self.negatable
        spellings = ["--" + self.name.replace("_", "-")] if is_switch else []
        option = typer.Option(
            *spellings, help=self.help, show_default=self.shown_default, rich_help_panel=self.panel
        )
        # None leaves the setting to its variable.
        annotation = Annotated[self.kind | None, option]  # type: ignore[name-defined]
        return Parameter(self.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_UP = ("up",)
_GATEWAY = ("up", "gateway")
_WORKER = ("up", "worker")
_ADDRESS = "Address to listen on."
_SHARED_REDIS = "The Redis that gateways and workers share."


def _diffusion(name: str, kind: type, help: str, shown_default: str = "its family's") -> Flag:
    return Flag(name, kind, _WORKER, help, shown_default, "Diffusion models", negatable=True)


# In the order of --help.
FLAGS = (
    Flag("model", list[str], _UP, "Hub name or folder; repeat for several.", DEFAULT_MODEL),
    Flag("model", str, ("worker",), "Hub name or folder.", DEFAULT_MODEL),
    Flag("config", str, _UP, "A TOML file with a table of settings for each model."),
    Flag("served_name", str, _WORKER, "The name that clients ask for.", "the model's"),
    Flag("aliases", str, _WORKER, "More names for it, with commas between; * is any text."),
    Flag("workers", int, _UP, "Workers for each model.", "1"),
    Flag("host", str, _GATEWAY, _ADDRESS, "127.0.0.1"),
    Flag("port", int, _GATEWAY, "Port to listen on.", "8000"),
    Flag("processes", int, _GATEWAY, "Gateway processes that share the port.", "1"),
    Flag("redis_url", list[str], ("gateway",), f"{_SHARED_REDIS} Repeat for several cells."),
    # These are lists so that a second URL is refused, and doesn't replace the first.
    Flag("redis_url", list[str], ("worker", "flower"), _SHARED_REDIS),
    Flag("allow_anonymous", bool, _GATEWAY, "Serve beyond loopback with no API keys."),
    Flag("keys_file", str, _GATEWAY, "A TOML file of keys and their limits; it may change."),
    Flag("redis_url", list[str], _UP, "Use this Redis.", "start a private one"),
    Flag("data_dir", str, _UP, "Where the private Redis keeps its data.", "one for each port"),
    Flag("temporary", bool, _UP, "Keep no data after the end."),
    Flag("name", str, ("worker",), "Its name in Flower.", "host and process id"),
    Flag("device", str, _WORKER, "cpu, cuda, cuda:N or mps.", "the best found"),
    Flag("threads", int, _WORKER, "CPU threads for the model.", "one per core"),
    Flag("quantize", str, _WORKER, "int8: smaller, faster weights on a CPU.", "off"),
    Flag("max_batch", int, _WORKER, "Generations that a worker runs at once."),
    Flag("chat_template", str, _WORKER, "A Jinja file to use in place of the model's own."),
    Flag("upstream", str, _WORKER, "The URL of a vLLM or llama-server that is to decode."),
    Flag("flower", bool, _UP, "Run Flower too."),
    Flag("flower_host", str, ("flower",), _ADDRESS, "127.0.0.1"),
    Flag("flower_port", int, ("up", "flower"), "Port for Flower.", "5555"),
    _diffusion("diffusion", str, "Its attention: full or block-causal."),
    _diffusion("stock_model", str, "A model type with its layers, such as qwen3."),
    _diffusion("mask_id", int, "The id of its mask token."),
    _diffusion("shift_logits", bool, "Its logits are about the next position."),
    _diffusion("block_size", int, "Tokens in a block."),
    _diffusion("threshold", float, "Commit every token surer than this.", "0.9"),
)


def takes_flags_of(command: str) -> Callable[[Command], Command]:
    """Give a function of `**flags` the signature from which Typer reads a command's flags."""
    parameters = [flag.parameter() for flag in FLAGS if command in flag.commands]

    def declare(function: Command) -> Command:
        function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {each.name: each.annotation for each in parameters}
        return function

    return declare
