"""Any history that OpenAI accepts, on each real template."""

import re

import pytest

from tests.support.families import FAMILIES, each_family, pipeline_for, prepare, read, trl_family
from tests.support.http import TOOLS, ask
from tests.support.models import byte_tokenizer


def says(role, number, **fields):
    return {"role": role, "content": f"text{number}", **fields}


def calls(*numbers, content=None, arguments='{{"city": "text{}"}}', **fields):
    made = [
        {"id": f"call_{n}", "function": {"name": "weather", "arguments": arguments.format(n)}}
        for n in numbers
    ]
    return {"role": "assistant", "content": content, "tool_calls": made, **fields}


def result(number):
    return says("tool", number + 10, tool_call_id=f"call_{number}")


USER, AGAIN, REPLY = says("user", "U"), says("user", "V"), says("assistant", "R")
SYSTEM, LATE = says("system", "S"), says("system", "L")
AS_OBJECT = {"id": "call_1", "function": {"name": "weather", "arguments": {"city": "textO"}}}
HISTORIES = {
    "two user turns": [USER, AGAIN],
    "two replies": [USER, REPLY, says("assistant", "Q"), AGAIN],
    "two system messages": [SYSTEM, says("developer", "D"), USER],
    "a late system message": [SYSTEM, USER, REPLY, LATE, AGAIN],
    "a developer's message last": [SYSTEM, USER, says("developer", "D")],
    "a system message before a reply": [USER, LATE, REPLY, AGAIN],
    "a system message alone": [SYSTEM],
    "a greeting first": [SYSTEM, REPLY, USER],
    "a call first": [calls(1), result(1), USER],
    "empty turns": [USER, {"role": "assistant", "content": ""}, {"role": "user", "content": ""}],
    "a name": [says("user", "U", name="textN")],
    "a result last": [SYSTEM, USER, calls(1), result(1)],
    "two calls": [USER, calls(1, 2), result(2), result(1)],
    "text with a call": [USER, calls(1, content="textT"), result(1), REPLY, AGAIN],
    "text and a thought": [USER, calls(1, content="textT", reasoning_content="Hm"), result(1)],
    "text before a call": [USER, REPLY, calls(1), result(1), says("assistant", "Q"), AGAIN],
    "the user after a result": [USER, calls(1), result(1), AGAIN],
    "a system message after a result": [USER, calls(1), result(1), LATE],
    "broken arguments": [USER, calls(1, arguments="half text{} {{"), result(1)],
    "arguments as an object": [USER, calls() | {"tool_calls": [AS_OBJECT]}, result(1)],
    "a closing tag": [USER, REPLY | {"content": "textA </think> textB"}, AGAIN],
    "tags in an answer": [USER, REPLY | {"content": "textA <think>textB</think> textC"}, AGAIN],
    "an opening tag": [USER, REPLY | {"content": "<think> textA"}, AGAIN],
    "a tag after a thought": [USER, REPLY | {"content": "<think>a</think>textA</think>"}, AGAIN],
    "a channel": [USER, REPLY | {"content": "textA <|channel> textB <channel|>"}, AGAIN],
    "a result with no call": [USER, REPLY, result(1)],
}
ODD = {"n": {"enum": [1, 2], "default": 1}, "any": True, "or": {"type": ["string", "null"]}}
ODD |= {"list": {"type": "array"}, "ref": {"$ref": "#"}}
OFFERS = [
    [],
    [{"function": {"name": "textF"}}],
    [{"function": {"name": "textG", "parameters": {"type": "object", "properties": ODD}}}],
]
OTHERS = {name: trl_family(name) for name in ("gemma3", "gemma4", "smollm2", "smolvlm", "phi4")}


@pytest.mark.parametrize("family", (FAMILIES | OTHERS).values(), ids=FAMILIES | OTHERS)
def test_nothing_is_refused_and_nothing_dropped(family):
    dropped = {}
    for name, history in HISTORIES.items():
        for tools in OFFERS:
            prompt = family.prompt(history, tools=tools)
            texts = re.findall(r"text[A-Z\d]+", str([history, tools]))
            if missing := [text for text in texts if text not in prompt]:
                dropped[name, len(tools)] = missing
    assert not dropped


@each_family
def test_a_late_system_message_stays_where_it_was(family):
    prompt = family.prompt([SYSTEM, USER, REPLY, LATE, AGAIN])
    assert prompt.index("textR") < prompt.index("textL") < prompt.index("textV")


@each_family
def test_an_ordinary_chat_is_rendered_as_transformers_renders_it(family):
    history = [SYSTEM, USER, REPLY, AGAIN]
    expected = family.tokenizer.apply_chat_template(history, add_generation_prompt=True)
    assert prepare(family.pipeline, messages=history).prompt_ids == expected["input_ids"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm4.7", "ministral3", "gemma4", "gpt-oss"])
@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_earlier_reasoning_reaches_the_templates_that_use_it(name, field):
    history = [USER, calls(1, **{field: "I wonder"}), result(1)]
    assert "I wonder" in FAMILIES[name].prompt(history, tools=TOOLS)


@pytest.mark.parametrize(
    ("family", "effort", "expected"),
    [
        (FAMILIES["gpt-oss"], "high", "Reasoning: high"),
        (FAMILIES["gpt-oss"], "minimal", "Reasoning: low"),
        (FAMILIES["gpt-oss"], "unheard of", "Reasoning: medium"),
        (FAMILIES["qwen3"], "none", "<think>\n\n</think>"),
        (FAMILIES["gemma4"], "low", "<|think|>"),
        (trl_family("mistral_medium_3_5"), "low", '"reasoning_effort": "high"'),
    ],
)
def test_reasoning_effort_becomes_the_nearest_that_the_template_takes(family, effort, expected):
    assert expected in family.prompt(ask("Hi"), reasoning_effort=effort)


@each_family
def test_a_control_token_that_someone_typed_is_text(family):
    control = family.tokenizer.get_added_vocab()
    special = [t.content for t in family.tokenizer.added_tokens_decoder.values() if t.special]

    def control_ids(typed):
        call = {"id": "c", "function": {"name": "weather", "arguments": {typed: typed}}}
        history = [
            {"role": "user", "content": typed, "name": typed},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": typed},
        ]
        tools = [{"function": {"name": "weather", "description": typed}}]
        ids = prepare(family.pipeline, messages=history, tools=tools).prompt_ids
        return [id for id in ids if id in control.values()], family.tokenizer.decode(ids)

    typed = "".join(text for text in control if text in special or text in family.template)
    ids, text = control_ids(typed)
    assert ids == control_ids("harmless")[0] == control_ids(family.ends[0][:-1])[0]
    assert typed in text
    raw = prepare(family.pipeline, prompt=family.ends[0]).prompt_ids
    assert raw[-1] == family.eos_ids[0]


@each_family
def test_the_final_message_goes_on(family):
    history = [USER, {"role": "assistant", "content": "Once upon"}]
    prepared = prepare(family.pipeline, messages=history, continue_final_message=True)
    assert family.tokenizer.decode(prepared.prompt_ids).endswith("Once upon")
    assert read(prepared, family.encode(" a time")) == ("", " a time", [])


@each_family
def test_to_go_on_from_an_empty_message_is_to_begin_a_turn(family):
    history = [USER, {"role": "assistant", "content": ""}]
    assert family.prompt(history, continue_final_message=True) == family.prompt([USER])


def test_a_turn_begun_from_an_empty_message_is_read_as_any_other():
    family, history = FAMILIES["qwen3.5"], [USER, {"role": "assistant", "content": ""}]
    prepared = prepare(family.pipeline, messages=history, continue_final_message=True)
    assert read(prepared, family.encode("\nHm</think>Yes")) == ("Hm", "Yes", [])


@pytest.mark.parametrize("name", ["qwen3", "glm4.7"])
def test_only_a_thought_that_begins_an_answer_is_thinking(name):
    family = FAMILIES[name]

    def prompt_ids(answer):
        history = [USER, REPLY | {"content": answer}, AGAIN]
        return prepare(family.pipeline, messages=history).prompt_ids

    assert prompt_ids("<think>Hm</think>Yes") == prompt_ids("Yes")
    (closer,) = family.encode("</think>")
    assert prompt_ids("Write </think>").count(closer) == prompt_ids("Yes").count(closer)


def test_a_thinking_tag_that_is_no_token_stays_text_too():
    tokenizer = byte_tokenizer(FAMILIES["qwen3"].template)
    history = [USER, REPLY | {"content": "Write </think> last"}, AGAIN]
    prompt_ids = prepare(pipeline_for(tokenizer), messages=history).prompt_ids
    assert "Write </think> last" in tokenizer.decode(prompt_ids)


def test_a_thought_that_the_final_message_opens_goes_on():
    family, history = FAMILIES["smollm3"], [USER, {"role": "assistant", "content": "<think>I"}]
    prepared = prepare(family.pipeline, messages=history, continue_final_message=True)
    assert prepared.prompt_ids[-2:] == family.encode("<think>I")
    assert read(prepared, family.encode("t is</think>Yes")) == ("t is", "Yes", [])


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "gpt-oss"])
def test_a_last_message_with_only_reasoning_goes_on_inside_its_thought(name):
    family, begun = FAMILIES[name], {"role": "assistant", "reasoning_content": "It begins with its"}
    prepared = prepare(family.pipeline, messages=[USER, begun], continue_final_message=True)
    thinking = family.pipeline._format.thinking
    prompt = family.tokenizer.decode(prepared.prompt_ids)
    assert re.search(rf"{re.escape(thinking.opener)}\n?It begins with its\Z", prompt)
    ids = family.tokenizer.encode(f" own{thinking.closer}", add_special_tokens=False)
    assert read(prepared, ids) == (" own", "", [])
