"""Fits any conversation to a template, so that the template refuses and drops none of it.

Everything is reworded in place: to move a message would spoil the prefix cache at each turn.
"""

import hashlib
import json
from collections.abc import Iterator
from itertools import pairwise

from tokenwire_workers.text.forms import HERMES, CallForm, fill
from tokenwire_workers.text.prompting.template import PROBE, ChatTemplate, called, offered, said
from tokenwire_workers.text.prompting.tool_schemas import NO_ARGUMENTS
from tokenwire_workers.text.schemas import Json

_GUIDE = "You can call these tools:\n{}\n\nTo call one, reply in this form:\n{}"
# For a template that insists on a turn where there was none.
_FILLERS = {"user": "(no message)", "assistant": "(no reply)"}


class ConversationFitter:
    """Probes a template once for what it can show, and rewords what it can't."""

    def __init__(self, template: ChatTemplate, written_calls: CallForm | None) -> None:
        """With `written_calls`, tools are described in the messages, and calls are in that form."""
        self._form = written_calls
        shows, tools = template.shows, None if written_calls else offered()
        user, reply, system = (said(role, PROBE) for role in ("user", "assistant", "system"))
        self._system = shows([system, user])
        self._late_system = shows([user, reply, system, user]) and shows([user, system])
        self._names = shows([said("user", name=PROBE)])
        self._repeats = shows([user, user]) and shows([user, reply, reply, user])
        self._empty = shows([said("user", ""), said("assistant", ""), user])
        self._no_user = shows([system], tools and offered(PROBE))
        self._reply_first = shows([reply, user])
        self._system_at_end = shows([system, user, reply])

        call, result = called(PROBE)
        self._any_id = shows([user, *called(id="call_0123456789abcdef")], tools)
        second, second_result = called(PROBE, "123456789")
        two = call | {"tool_calls": call["tool_calls"] + second["tool_calls"]}
        self._several_calls = shows([user, two, result, second_result], tools)
        talking = call | {"content": PROBE}
        self._text_with_calls = shows([user, talking, result, reply, user], tools)
        self._alternates = bool(tools) and not shows([user, call, result, user], tools)
        if tools:
            self._reply_first &= shows([call, result, reply, user], tools)
        raw = call["tool_calls"][0] | {"function": {"name": "f", "arguments": PROBE}}
        self._raw_arguments = shows([user, call | {"tool_calls": [raw]}, result], tools)
        self._bare_tools = shows([user], [{"type": "function", "function": {"name": PROBE}}])

    def fit(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The messages and the tools to give the template."""
        messages = [self._named(message) for message in messages]
        if self._form:
            messages = self._with_written_calls(messages, tools, self._form)
            tools = []
        else:
            messages = [each for turn in _turns(messages) for each in self._native_turn(*turn)]
            if not self._bare_tools:
                blank = {"description": "", "parameters": NO_ARGUMENTS}
                tools = [tool | {"function": _or(tool["function"], blank)} for tool in tools]
        return self._filled(self._merged(self._placed_system(messages))), tools

    def _named(self, message: Json) -> Json:
        if message.get("name") and not self._names and message["role"] != "tool":
            return message | {"content": f"{message['name']}: {message['content']}"}
        return message

    def _with_written_calls(
        self, messages: list[Json], tools: list[Json], form: CallForm
    ) -> list[Json]:
        written = []
        for message in messages:
            if message["role"] == "tool":
                written.append(_result_from_user(message))
                continue
            fields = dict(message)
            if calls := [call["function"] for call in fields.pop("tool_calls", ())]:
                text = form.write([(call["name"], call["arguments"]) for call in calls])
                fields["content"] = "\n".join(filter(None, [fields["content"], text]))
            written.append(fields)
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            after_system = 1 if written[0]["role"] == "system" else 0
            written.insert(after_system, said("system", _GUIDE.format(listed, _example(form))))
        return written

    def _native_turn(self, message: Json, results: list[Json]) -> Iterator[Json]:
        if "tool_calls" not in message:
            yield _result_from_user(message) if message["role"] == "tool" else message
            return
        calls = [self._call(call) for call in message["tool_calls"]]
        results = [
            each | {"tool_call_id": self._id(each.get("tool_call_id", ""))} for each in results
        ]
        if message["content"] and not self._text_with_calls:
            yield said("assistant", message["content"])
            message = message | {"content": ""}
        if self._several_calls:
            yield from (message | {"tool_calls": calls}, *results)
            return
        order = {call["id"]: index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result["tool_call_id"], len(calls)))
        for index, call in enumerate(calls):
            yield (said("assistant", "") if index else message) | {"tool_calls": [call]}
            yield from results[index : index + 1]
        yield from results[len(calls) :]

    def _call(self, call: Json) -> Json:
        function = call["function"]
        if isinstance(function["arguments"], str) and not self._raw_arguments:
            function = function | {"arguments": {"arguments": function["arguments"]}}
        return call | {"id": self._id(call["id"]), "function": function}

    def _id(self, call_id: str) -> str:
        """Mistral's templates refuse an id that isn't nine letters and digits."""
        return call_id if self._any_id else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def _placed_system(self, messages: list[Json]) -> list[Json]:
        # Mistral Nemo writes it into the last message, and only if that is the user's.
        is_shown = self._system and (self._system_at_end or messages[-1]["role"] == "user")
        placed, is_late = [], False
        for message in messages:
            is_late |= message["role"] != "system"
            if message["role"] != "system":
                placed.append(message)
            elif is_late and self._system and not self._late_system:
                placed.append(said("user", f"System: {message['content']}", joins=True))
            else:
                placed.append(message | {"role": "system" if is_shown else "user", "joins": True})
        return placed

    def _merged(self, messages: list[Json]) -> list[Json]:
        """Many templates take one system message only, and want the other roles to alternate."""
        runs: list[list[Json]] = [[messages[0]]]
        for last, message in pairwise(messages):
            is_plain = "tool_calls" not in last and "tool_calls" not in message
            may_join = last["role"] == message["role"] != "tool" and is_plain
            if may_join and ("joins" in last or "joins" in message or not self._repeats):
                runs[-1].append(message)
            else:
                runs.append([message])
        return [_joined(run) for run in runs]

    def _filled(self, messages: list[Json]) -> list[Json]:
        filled: list[Json] = []
        speaker = None  # of the last message that is no call or result, as Mistral counts turns
        for message in messages:
            role, is_call = message["role"], "tool_calls" in message
            needs_user = speaker is None and not self._reply_first
            if role == "assistant" and (needs_user or (speaker == role and self._alternates)):
                filled.append(said(speaker := "user", _FILLERS["user"]))
            elif role == speaker == "user" and self._alternates:
                filled.append(said("assistant", _FILLERS["assistant"]))
            if role in _FILLERS and not is_call:
                speaker = role
                if not self._empty and not message["content"].strip():
                    filled.append(message | {"content": _FILLERS[role]})
                    continue
            filled.append(message)
        if not self._no_user and all(message["role"] != "user" for message in filled):
            filled.insert(filled[0]["role"] == "system", said("user", _FILLERS["user"]))
        return filled


def _turns(messages: list[Json]) -> list[tuple[Json, list[Json]]]:
    """Each message, with the results of its calls."""
    turns: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] == "tool" and turns and "tool_calls" in turns[-1][0]:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _joined(run: list[Json]) -> Json:
    joined = {key: value for each in run for key, value in each.items() if key != "joins"}
    for key in joined.keys() & {"content", "reasoning_content"}:
        joined[key] = "\n\n".join(each[key] for each in run if key in each)
    return joined


def _or(fields: Json, defaults: Json) -> Json:
    return fields | {key: value for key, value in defaults.items() if key not in fields}


def _result_from_user(result: Json) -> Json:
    return said("user", f"<tool_response>\n{result['content']}\n</tool_response>", joins=True)


def _example(form: CallForm) -> str:
    if form.heads != HERMES.heads:
        return form.write([("NAME", {"KEY": "VALUE"})])
    head = fill(form.heads[0].replace('"{name}"', "<its name>"))
    return f"{head}<a JSON object>{form.tails[0]}"
