import json

import pytest

from tests.support.families import pipeline_for, prepare, read
from tests.support.http import CALL, TOOLS
from tests.support.models import BOS, byte_tokenizer, sentencepiece_tokenizer
from tokenwire import TokenwireError
from tokenwire.errors import SetupError

HI = [{"role": "user", "content": "Hi"}]


def render(tokenizer, template_file=None, **fields):
    pipeline = pipeline_for(tokenizer, template_file=template_file)
    return tokenizer.decode(prepare(pipeline, **fields).prompt_ids)


def test_one_bos_when_template_and_tokenizer_both_add_it():
    tokenizer = byte_tokenizer()
    ids = prepare(pipeline_for(tokenizer), messages=HI).prompt_ids
    assert ids == tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert ids.count(BOS) == 1
    assert render(tokenizer, prompt="Hi") == render(tokenizer, prompt="<s>Hi") == "<s>Hi"


def test_parts_developer_and_name_all_reach_the_prompt():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": "Be brief.", "colour": "red"},
        {"role": "user", "content": parts, "name": "ann"},
    ]
    assert render(byte_tokenizer(), messages=messages) == (
        "<s>[system]Be brief.<|end|>[user]ann: one\ntwo<|end|>[assistant]"
    )


def test_a_template_that_refuses_system_messages_gets_their_text_from_the_user():
    tokenizer = byte_tokenizer(
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    system = {"role": "system", "content": "Be brief."}
    assert render(tokenizer, messages=[system, *HI]) == "[Be brief.\n\nHi]"
    assert render(tokenizer, messages=[{"role": "assistant", "content": "Hi"}]) == (
        "[(no message)][Hi]"
    )


def test_a_refusal_by_the_template_is_passed_on():
    tokenizer = byte_tokenizer("{{ raise_exception('no mood') if mood }}{{ messages[0].content }}")
    with pytest.raises(TokenwireError, match="refused by the chat template: no mood"):
        render(tokenizer, messages=HI, chat_template_kwargs={"mood": True})


def test_a_model_with_no_template_gets_a_transcript_that_stops_at_the_next_turn():
    tokenizer = byte_tokenizer(None)
    assert render(tokenizer, messages=HI) == "<s>User: Hi\nAssistant:"
    pipeline, ids = pipeline_for(tokenizer), tokenizer.encode("Yes\nUser:")
    assert read(prepare(pipeline, messages=HI), ids)[1] == "Yes"
    assert read(prepare(pipeline, prompt="Hi"), ids)[1] == "Yes\nUser:"


def test_a_template_file(tmp_path):
    file = tmp_path / "template.jinja"
    file.write_bytes(b"\xef\xbb\xbf{% for m in messages %}Q: {{ m.content }}\r\n{% endfor %}A:")
    assert render(byte_tokenizer(), str(file), messages=HI) == "Q: Hi\nA:"
    file.write_text("{% for")
    with pytest.raises(SetupError, match="no Jinja template"):
        render(byte_tokenizer(), str(file), messages=HI)


USED = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
ROUND_TRIP = [
    *HI,
    {"role": "assistant", "tool_calls": [USED]},
    {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
]


def test_a_template_that_ignores_tools_gets_them_in_the_messages():
    text = render(byte_tokenizer(), messages=ROUND_TRIP, tools=TOOLS)
    assert text.startswith('<s>[system]You can call these tools:\n{"name": "weather", "parameters"')
    assert text.endswith(
        f"[assistant]{CALL}<|end|>[user]<tool_response>\nSunny\n</tool_response><|end|>[assistant]"
    )


def test_a_template_that_knows_tools_gets_them_as_they_are():
    tokenizer = byte_tokenizer(
        "{% for t in tools %}{{ t.function | tojson }};{% endfor %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
        "{% endfor %}{{ mood }}"
    )
    text = render(tokenizer, messages=ROUND_TRIP, tools=TOOLS, chat_template_kwargs={"mood": "!"})
    call = CALL.replace("\n", "")
    listed = "".join(json.dumps(tool["function"]) + ";" for tool in TOOLS)
    assert text == f"{listed}[user]Hi[assistant]{call}[tool]Sunny!"


def test_ids_are_shortened_for_a_template_that_insists():
    tokenizer = byte_tokenizer(
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ raise_exception('nine') if c.id | length != 9 }}"
        "<tool_call>{{ c.function | tojson }}</tool_call>#{{ c.id }}"
        "{% endfor %}#{{ m.tool_call_id }}{% endfor %}"
    )
    *_, of_call, _, of_result = render(tokenizer, messages=ROUND_TRIP, tools=TOOLS).split("#")
    assert (len(of_call), of_result) == (9, of_call)


@pytest.mark.parametrize("arguments", ["[" * 1500, "half {"], ids=len)
def test_earlier_arguments_that_are_no_sound_object_stay_a_string(arguments):
    call = {"function": {"name": "weather", "arguments": arguments}}
    text = render(byte_tokenizer(), messages=[*HI, {"role": "assistant", "tool_calls": [call]}])
    assert json.dumps(arguments) in text


def test_half_a_character_in_earlier_arguments_is_replaced():
    call = {"function": {"name": "weather", "arguments": '{"a": "\\ud800"}'}}
    text = render(byte_tokenizer(), messages=[*HI, {"role": "assistant", "tool_calls": [call]}])
    assert '{"a": "\ufffd"}' in text


@pytest.mark.parametrize("is_named", [False, True])
def test_a_template_in_a_tokenizers_config(tmp_path, is_named):
    file, template = tmp_path / "tokenizer_config.json", "Q: {{ messages[0].content }}\nA:"
    named = [{"name": "rag", "template": "no"}, {"name": "default", "template": template}]
    config = json.dumps({"bos_token": "<s>", "chat_template": named if is_named else template})
    file.write_text(config, encoding="utf-8-sig")
    assert render(byte_tokenizer(), str(file), messages=HI) == "Q: Hi\nA:"
    for content, reason in [("{}", "has no default chat_template"), ("{", "can't read")]:
        file.write_text(content)
        with pytest.raises(SetupError, match=reason):
            render(byte_tokenizer(), str(file), messages=HI)


def test_a_typed_control_token_gains_no_space_from_sentencepiece():
    tokenizer = sentencepiece_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}</s>"
    ids = prepare(pipeline_for(tokenizer), messages=[{"role": "user", "content": "a</s>a"}])[0]
    assert (tokenizer.decode(ids), ids.count(tokenizer.eos_token_id)) == ("a</s>a</s>", 1)


@pytest.mark.parametrize("source", ["{{ prompt }}", "{% for", "{{ raise_exception('no') }}"])
def test_a_models_own_template_is_checked_as_a_file_is(source):
    with pytest.raises(SetupError, match="own chat template is no Jinja template"):
        pipeline_for(byte_tokenizer(source))
