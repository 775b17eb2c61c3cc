"""How each family of models writes its tool calls and its thinking, as data.

Patterns say what is read, and forgive a model's slips. Written forms say what a constraint lets it
write: in those, `{name}` is a tool's name or a key, `{id}` a call's id, and `\\n?` a line break
that may be left out.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from regex import escape


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """Arguments as keys and values. A string stands bare, so only the schema tells its type."""

    key_pattern: str
    end_pattern: str
    value_ends: tuple[str, ...]  # the first is the one that is written
    key: str
    gap: str  # after each pair


@dataclass(frozen=True)
class Quoted:
    """Arguments as JSON would have them, but with bare keys, and strings that escape nothing."""

    quote: str


@dataclass(frozen=True, kw_only=True)
class CallForm:
    name: str
    arguments: Pairs | Quoted | None = None  # None for JSON

    opener: str = ""
    bare_pattern: str = ""  # a call that begins the reply, with no opener
    head_pattern: str  # from the opener to the arguments
    is_object: bool = False  # the whole call is JSON, so its keys may come in any order
    stray_characters: str = ""  # which may stand between the arguments and the closer
    id_pattern: str = ""  # and so may this
    closer: str = ""
    trims: bool = True  # line breaks before the opener are layout

    before: str = ""  # the first call
    heads: tuple[str, ...]
    tails: tuple[str, ...] = ("",)
    between: str | None = None  # None if a turn has room for one call
    after: str = ""  # the last call

    def lead(self, name: str) -> str:
        """All that is written before the arguments of a first call."""
        return self.before + fill(self.heads[0], name)

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Calls, each a name and its arguments, as the model would write them."""
        written = [
            fill(self.heads[0], name) + self._write_arguments(arguments) + fill(self.tails[0])
            for name, arguments in calls
        ]
        between = "\n" if self.between is None else fill(self.between)
        return self.before + between.join(written) + fill(self.after)

    def _write_arguments(self, arguments: Any) -> str:
        form = self.arguments
        if isinstance(form, Quoted):
            return _write_quoted(arguments, form.quote)
        if form is None or not isinstance(arguments, dict):
            return json.dumps(arguments, ensure_ascii=False)
        return "".join(
            fill(form.key, key)
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + fill(form.value_ends[0] + form.gap)
            for key, value in arguments.items()
        )


@dataclass(frozen=True, kw_only=True)
class ThinkingForm:
    name: str
    opener: str
    closer: str
    trims: bool = True  # a line break before the closer is layout
    efforts: tuple[str, ...] = ()  # those that the models know, if their template takes any word

    # Where a reply is a series of messages, each with a header and ended by the closer:
    turn: str = ""  # what begins each after the first
    answer_pattern: str = ""
    answer_heads: tuple[str, ...] = ("",)


def fill(written: str, name: str = "") -> str:
    return written.replace("\n?", "").replace("{name}", name)


def _write_quoted(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_write_quoted(v, quote)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_write_quoted(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


_NAME = r"(?P<name>[\w.:-]++)"
_NAME_KEY = r'\{\s*"name"\s*:\s*"(?P<name>[^"]*)"'
_TURN = "<|start|>assistant"
_HEADER = rf"(?:{escape(_TURN)})?"
_HEADER_END = r"(?:[\w ]|<\|channel\|>|<\|constrain\|>)*<\|message\|>"
_RECIPIENT = rf"{_HEADER}(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}{_HEADER_END}"

# Qwen2.5, Qwen3, Granite 4, SmolLM3; and what a model with no form of its own is told to write.
HERMES = CallForm(
    name="hermes",
    opener="<tool_call>",
    head_pattern=rf'\s*{_NAME_KEY}\s*,\s*"arguments"\s*:\s*(?=\{{)',
    is_object=True,
    stray_characters="},",
    closer="</tool_call>",
    heads=('<tool_call>\n{"name": "{name}", "arguments": ',),
    tails=("}\n</tool_call>",),
    between="\n",
)
_LLAMA = CallForm(
    name="llama",
    opener="<|python_tag|>",
    bare_pattern=rf'\s*(?:{_NAME_KEY}|\{{\s*"(?:type|parameters|arguments)")',
    head_pattern=(
        r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"]*)"'
        r'\s*,\s*"(?:parameters|arguments)"\s*:'
    ),
    is_object=True,
    stray_characters="},;",
    heads=(
        '{"name": "{name}", "parameters": ',
        '<|python_tag|>{"name": "{name}", "parameters": ',
    ),
    tails=("}",),
)
# Qwen3-Coder, Qwen3.5 and later, Nemotron 3
_QWEN_XML = CallForm(
    name="qwen-xml",
    arguments=Pairs(
        key_pattern=r"\s*<parameter=([^>\n]*)>(?:\n|(?=[^\n]))",
        end_pattern=r"\s*</function>",
        value_ends=("\n</parameter>", "</parameter>"),
        key="<parameter={name}>\n",
        gap="\n",
    ),
    opener="<tool_call>",
    head_pattern=rf"\s*<function={_NAME}>",
    closer="</tool_call>",
    heads=("<tool_call>\n<function={name}>\n",),
    tails=("</function>\n</tool_call>",),
    between="\n",
    after="\n?",
)
_GLM = CallForm(
    name="glm",
    arguments=Pairs(
        key_pattern=r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>",
        end_pattern=r"\s*(?=</tool_call>)",
        value_ends=("</arg_value>",),
        key="<arg_key>{name}</arg_key>\n?<arg_value>",
        gap="\n?",
    ),
    opener="<tool_call>",
    head_pattern=rf"\s*{_NAME}(?=\s*<)",
    closer="</tool_call>",
    heads=("<tool_call>{name}\n?",),
    tails=("</tool_call>",),
    between="\n?",
)
# Mistral Nemo
_MISTRAL_LIST = CallForm(
    name="mistral-list",
    opener="[TOOL_CALLS]",
    head_pattern=rf'\s*\[?\s*{_NAME_KEY}\s*,\s*"arguments"\s*:',
    is_object=True,
    stray_characters="}],",
    id_pattern=r'"id"\s*:\s*"[^"]*"',
    before="[TOOL_CALLS][",
    heads=('{"name": "{name}", "arguments": ',),
    tails=("}", ', "id": "{id}"}'),
    between=", ",
    after="]",
)
# Mistral Small 3, Ministral 3
_MISTRAL = CallForm(
    name="mistral",
    opener="[TOOL_CALLS]",
    head_pattern=rf"\s*{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
    heads=("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
    between="",
)
_GEMMA = CallForm(
    name="gemma",
    arguments=Quoted('<|"|>'),
    opener="<|tool_call>",
    head_pattern=rf"\s*call:{_NAME}(?=\{{)",
    closer="<tool_call|>",
    heads=("<|tool_call>call:{name}",),
    tails=("<tool_call|>",),
    between="",
)
# gpt-oss
_HARMONY = CallForm(
    name="harmony",
    bare_pattern=_RECIPIENT,
    head_pattern=_RECIPIENT,
    heads=(
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        " to=functions.{name}<|channel|>commentary json<|message|>",
    ),
)
CALL_FORMS = (HERMES, _LLAMA, _QWEN_XML, _GLM, _MISTRAL_LIST, _MISTRAL, _GEMMA, _HARMONY)
# Read by the tokenizer's own `response_template`, and constrained as the common form is.
DECLARED = replace(HERMES, name="declared")

_THINK = ThinkingForm(name="think", opener="<think>", closer="</think>")
THINKING_FORMS = (
    _THINK,
    ThinkingForm(name="mistral-think", opener="[THINK]", closer="[/THINK]"),
    ThinkingForm(name="gemma-thought", opener="<|channel>thought", closer="<channel|>"),
    ThinkingForm(
        name="harmony-analysis",
        opener="<|channel|>analysis<|message|>",
        closer="<|end|>",
        trims=False,
        efforts=("low", "medium", "high"),
        turn=_TURN,
        answer_pattern=rf"{_HEADER}<\|channel\|>(?:final|commentary){_HEADER_END}",
        answer_heads=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
        ),
    ),
)
# The template shows no thinking. A leading `<think>` is still read, but no constraint waits for it.
NO_THINKING = replace(_THINK, name="none")


@dataclass(frozen=True)
class ReplyFormat:
    calls: CallForm
    thinking: ThinkingForm

    @property
    def name(self) -> str:
        return f"{self.calls.name},{self.thinking.name}"

    @property
    def thinks(self) -> bool:
        return self.thinking.name != NO_THINKING.name


# How release 1225521 read every model. A reply that it began is read on in the same way.
FIRST_RELEASE = ReplyFormat(replace(HERMES, trims=False), replace(NO_THINKING, trims=False))
