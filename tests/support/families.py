"""Each family's real chat template, on a tokenizer of bytes that has the family's markers.

The templates come from the installed `trl`, and from llama.cpp's `models/templates`, which is
looked for in $LLAMA_CPP_TEMPLATES and then in the cache folder.
"""

import json
import os
import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.models import EOS, byte_tokenizer, save_model
from tests.support.tools import TEMPLATES, need
from tokenwire.bus.messages import Claim
from tokenwire.deltas import Parts
from tokenwire.request import Request
from tokenwire_workers.text.pipeline import TextPipeline

_SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]')
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
CONTEXT = 8192


def pipeline_for(tokenizer, context=CONTEXT, eos_ids=(EOS,), **options):
    model = SimpleNamespace(
        tokenizer=tokenizer, vocab_size=len(tokenizer), eos_ids=set(eos_ids), closing_id=None
    )
    return TextPipeline(model, context, **options)


def prepare(pipeline, **fields):
    return pipeline.prepare(Claim(":id", "fence", 0, Request(**fields), None, [], 0))


def summary(deltas):
    """The reasoning, the text, and each call's name and arguments."""
    parts = Parts()
    for delta in deltas:
        parts.add(delta)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in parts.tool_calls]
    return parts.reasoning, parts.text, calls


def read(prepared, ids):
    """What a reply of these tokens comes to. Each must fit its constraint, if it has one."""
    deltas = []
    for token in ids:
        if constraint := prepared.constraint:
            banned = constraint.banned()
            assert constraint.fits(token), f"token {len(deltas)} doesn't fit: {summary(deltas)}"
            assert banned is None or not banned[token]
        deltas.append(prepared.text.add(token))
        if constraint:
            constraint.accept(token)
        prepared.text.tail(final=False)
    return summary([*deltas, prepared.text.tail(final=True)])


@dataclass(frozen=True)
class Family:
    file: str
    ends: tuple[str, ...]
    calls: str
    thinking: str = "none"
    one_call: bool = False

    @cached_property
    def template(self):
        path = distribution("trl").locate_file(f"trl/chat_templates/{self.file}.jinja")
        if not path.exists():
            need("chat templates")
            path = TEMPLATES / path.name
        return path.read_text()

    @cached_property
    def tokenizer(self):
        tokenizer = byte_tokenizer(self.template)
        special = {*_SPECIAL.findall(self.template), *self.ends, "<|constrain|>", "<|python_tag|>"}
        tokenizer.add_tokens(sorted(special), special_tokens=True)
        tokenizer.add_tokens(sorted(set(_ADDED.findall(self.template))))
        return tokenizer

    @cached_property
    def eos_ids(self):
        return [*self.tokenizer.convert_tokens_to_ids(list(self.ends)), EOS]

    @cached_property
    def pipeline(self):
        return pipeline_for(self.tokenizer, eos_ids=self.eos_ids)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, messages, **fields):
        prepared = prepare(self.pipeline, messages=messages, **fields)
        return self.tokenizer.decode(prepared.prompt_ids)

    def writes(self, content="", thought=None, calls=()):
        """An assistant's turn as the template has it, from after the prompt to the end token."""
        message = {"role": "assistant", "content": content}
        if thought and "Ministral" in self.file:
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": content}]
            message["content"] = parts
        elif thought:
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = [
                {"id": f"abcdefgh{n}", "function": {"name": name, "arguments": arguments}}
                for n, (name, arguments) in enumerate(calls)
            ]
        if "SmolLM3" in self.file:  # its template leaves both to the content
            tagged = [
                f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
                for call in message.get("tool_calls", ())
            ]
            opening = f"<think>\n{thought}\n</think>\n" if thought else ""
            message["content"] = opening + content + "\n".join(tagged)
        question = {"role": "user", "content": "wvk7"}
        options = {"tokenize": False, "enable_thinking": True}
        render = self.tokenizer.apply_chat_template
        prompt = render([question], add_generation_prompt=True, **options).partition("wvk7")[2]
        whole = render([question, message], **options).partition("wvk7")[2]
        turn = whole[len(os.path.commonprefix([prompt, whole]).rstrip("<")) :]  # noqa: RUF071
        ends = "|".join(map(re.escape, [*self.ends, "</s>"]))
        return re.split(ends, turn)[0] + self.ends[0]

    def save(self, folder):
        """A tiny random model with this family's template and tokens."""
        path = save_model(folder, tokenizer=self.tokenizer, max_position_embeddings=CONTEXT)
        config = Path(path, "generation_config.json")
        ends = {"eos_token_id": self.eos_ids}
        config.write_text(json.dumps(json.loads(config.read_text()) | ends))
        return path


_IM = ("<|im_end|>",)
_LLAMA = ("<|eot_id|>", "<|eom_id|>")
_GLM = ("<|observation|>", "<|user|>")
FAMILIES = {
    "qwen2.5": Family("qwen2_5", _IM, "hermes"),
    "qwen3": Family("qwen3", _IM, "hermes", "think"),
    "qwen3-vl": Family("qwen3_vl", _IM, "hermes"),
    "granite4": Family("ibm-granite-granite-4.0", ("<|end_of_text|>",), "hermes"),
    "smollm3": Family("HuggingFaceTB-SmolLM3-3B", _IM, "hermes (described)", "think"),
    "llama3.1": Family("llama3_1", _LLAMA, "llama", one_call=True),
    "llama3.2": Family("llama3_2", _LLAMA, "llama", one_call=True),
    "llama3.3": Family("meta-llama-Llama-3.3-70B-Instruct", _LLAMA, "llama", one_call=True),
    "qwen3-coder": Family("qwen3_coder", _IM, "qwen-xml"),
    "qwen3.5": Family("qwen3_5_think", _IM, "qwen-xml", "think"),
    "qwen3.6": Family("qwen3_6", _IM, "qwen-xml", "think"),
    "nemotron3": Family("nemotron_3_nano", _IM, "qwen-xml", "think"),
    "glm4.5": Family("glm4moe", _GLM, "glm", "think"),
    "glm4.7": Family("glm4_7", _GLM, "glm", "think"),
    "mistral-nemo": Family("mistralai-Mistral-Nemo-Instruct-2407", ("</s>",), "mistral-list"),
    "mistral-small3": Family("Mistral-Small-3.2-24B-Instruct-2506", ("</s>",), "mistral"),
    "ministral3": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512", ("</s>",), "mistral", "mistral-think"
    ),
    "gemma4": Family("gemma4_v10", ("<turn|>", "<|tool_response>"), "gemma", "gemma-thought"),
    "gpt-oss": Family("gptoss", ("<|call|>", "<|return|>"), "harmony", "harmony-analysis", True),
}
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
_FORMS = (
    "qwen3",
    "llama3.1",
    "qwen3.5",
    "glm4.5",
    "mistral-nemo",
    "ministral3",
    "gemma4",
    "gpt-oss",
)
each_form = pytest.mark.parametrize("family", [FAMILIES[name] for name in _FORMS], ids=_FORMS)


@cache
def trl_family(file):
    return Family(file, ("</s>",), "")
