"""Finds a model's format by evidence: the one that reads back what its own template writes."""

import json
import logging
from contextlib import suppress
from os.path import commonprefix

from tokenwire.deltas import Parts
from tokenwire.errors import SetupError
from tokenwire_workers.text.forms import (
    CALL_FORMS,
    DECLARED,
    HERMES,
    NO_THINKING,
    THINKING_FORMS,
    CallForm,
    ReplyFormat,
    ThinkingForm,
)
from tokenwire_workers.text.parsing.declared_parser import thinking_field
from tokenwire_workers.text.parsing.form_parser import FormParser
from tokenwire_workers.text.prompting.template import PROBE, ChatTemplate, called, offered, said
from tokenwire_workers.text.schemas import Json

log = logging.getLogger(__name__)

_CALLS = {form.name: form for form in (*CALL_FORMS, DECLARED)}
_THINKING = {form.name: form for form in (*THINKING_FORMS, NO_THINKING)}
_QUESTION = said("user", "wvk7")


def choose_format(
    template: ChatTemplate, setting: str, declared: Json | None
) -> tuple[ReplyFormat, bool]:
    """And whether the template shows tools. `declared` is the tokenizer's `response_template`."""
    call, result = called(PROBE)
    shows_tools = template.shows([_QUESTION, call, result], offered(PROBE))
    thinking = _thinking_form(template)
    calls = _call_form(_turn(template, call), thinking)
    if declared and (not calls or (thinking is NO_THINKING and thinking_field(declared))):
        calls = DECLARED
    found = ReplyFormat(calls or HERMES, thinking)
    if setting != "auto":
        chosen = named(setting, found)
        return chosen, shows_tools and (chosen.calls is calls or not calls)
    if not (calls and shows_tools):
        reason = "writes calls in no known form" if shows_tools else "shows no tool calls"
        log.info("the chat template %s, so tools are described as %s", reason, found.calls.name)
    return found, shows_tools and calls is not None


def named(names: str, otherwise: ReplyFormat) -> ReplyFormat:
    """The format with a form of calls, of thinking or of both, as `names` lists them."""
    calls, thinking = otherwise.calls, otherwise.thinking
    for name in names.lower().replace(",", " ").split():
        if name not in _CALLS | _THINKING | {"auto": None}:
            raise SetupError(
                f"reply_format: no form is called {name!r}. Those of tool calls are "
                f"{', '.join(_CALLS)}; those of thinking are {', '.join(_THINKING)}"
            )
        calls, thinking = _CALLS.get(name, calls), _THINKING.get(name, thinking)
    return ReplyFormat(calls, thinking)


def _call_form(turn: str, thinking: ThinkingForm) -> CallForm | None:
    for form in CALL_FORMS:
        calls = _read(turn, ReplyFormat(form, thinking)).tool_calls
        with suppress(ValueError):
            if [json.loads(call["function"]["arguments"]) for call in calls] == [{"x": PROBE}]:
                return form
    return None


def _thinking_form(template: ChatTemplate) -> ThinkingForm:
    turn = _turn(template, said("assistant", reasoning_content=PROBE))
    for form in THINKING_FORMS:
        if _read(turn, ReplyFormat(HERMES, form)).reasoning.strip() == PROBE:
            return form
    # Some never write a thought out, but ask for one, or take it out of earlier turns.
    for form in THINKING_FORMS:
        if form.opener in template.source or (not form.turn and form.closer in template.source):
            return form
    return NO_THINKING


def _turn(template: ChatTemplate, message: Json) -> str:
    """What the template writes of an assistant's message, from where the model would."""
    tools = offered() if "tool_calls" in message else None
    prompt = template.try_render([_QUESTION], tools)
    whole = template.try_render([_QUESTION, message], tools, add_generation_prompt=False)
    header, turn = (text.rpartition(_QUESTION["content"])[2] for text in (prompt, whole))
    for form in THINKING_FORMS:
        header = header.partition(form.opener)[0]
    return turn[len(commonprefix([header, turn])) :]  # noqa: RUF071  (they are no paths)


def _read(turn: str, format: ReplyFormat) -> Parts:
    parser, parts = FormParser(format, {"f": {}}), Parts()
    parts.add(parser.add(turn).fields())
    parts.add(parser.ending_with("", final=True).fields())
    return parts
