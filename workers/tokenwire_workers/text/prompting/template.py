"""A model's chat template: where it comes from, how it is rendered, and what it shows."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from tokenwire.content import Image
from tokenwire.errors import SetupError
from tokenwire_workers.text.prompting.images import IMAGE_MARK, ImageModel, marked
from tokenwire_workers.text.schemas import Json

# For a model that has no template. docs/protocol.md shows what it makes.
_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
TRANSCRIPT_STOPS = ["\nUser:", "\nSystem:", "\nAssistant:"]  # or it would write both sides
REFUSALS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
PROBE = "qzj0"  # a text that no template holds of itself


def said(role: str, content: str = "a", **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def called(text: str = "a", id: str = "abcdefghi") -> tuple[Json, Json]:
    """A turn that calls the tool of `offered` with `text`, and the same text as its result."""
    call = {"id": id, "type": "function", "function": {"name": "f", "arguments": {"x": text}}}
    return said("assistant", "", tool_calls=[call]), said("tool", text, name="f", tool_call_id=id)


def offered(description: str = "a") -> list[Json]:
    schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    function = {"name": "f", "description": description, "parameters": schema}
    return [{"type": "function", "function": function}]


class ChatTemplate:
    """Renders messages of text and marks for images, whichever way the template wants them."""

    def __init__(
        self, tokenizer: Any, file: str | None = None, images: ImageModel | None = None
    ) -> None:
        self.images = images
        self._tokenizer = tokenizer
        self.is_transcript = not (file or tokenizer.chat_template)
        self._override = _read(file) if file else _TRANSCRIPT if self.is_transcript else None
        self.source = str(self._override or tokenizer.chat_template)  # to look for words in
        self._text_as_parts = self._thought_as_part = False
        self._text_as_parts = not self._shows_a_question()
        if not self._shows_a_question():
            raise SetupError(
                f"--chat-template: {file} is no Jinja template of messages"
                if file
                else "the model's own chat template is no Jinja template of messages, and would "
                "drop what users say; mend it, or give another with --chat-template"
            )
        thought = [said("user"), said("assistant", reasoning_content=PROBE)]
        self._thought_as_part = not self.shows(thought)
        self._thought_as_part &= self.shows(thought) and self._thought_part_is_read(thought)
        self._images_as_parts = {"user", "tool"}  # the roles whose images the template writes
        shown = PROBE + marked([Image("0" * 64)])
        call, result = called()
        for messages in ([said("user", shown)], [said("user"), call, result | {"content": shown}]):
            if images and not (self.shows(messages) and images.token in self.try_render(messages)):
                self._images_as_parts.remove(messages[-1]["role"])

    def render(self, messages: list[Json], tools: list[Json] | None = None, **options: Any) -> str:
        """Raises one of REFUSALS."""
        text: str = self._tokenizer.apply_chat_template(
            [self._with_parts(message) for message in messages],
            tools=tools or None,
            chat_template=self._override,
            tokenize=False,
            **{"add_generation_prompt": not options.get("continue_final_message")} | options,
        )
        return text

    def try_render(self, messages: list[Json], tools: list[Json] | None = None, **more: Any) -> str:
        try:
            return self.render(messages, tools, **more)
        except REFUSALS:
            return ""

    def shows(self, messages: list[Json], tools: list[Json] | None = None, **options: Any) -> bool:
        """Whether it takes these, and writes out every `PROBE` among them."""
        text = self.try_render(messages, tools, **options)
        return bool(text) and text.count(PROBE) >= str([messages, tools]).count(PROBE)

    def _shows_a_question(self) -> bool:
        return any(self.shows([said("user", PROBE)], tools) for tools in (None, offered()))

    def _thought_part_is_read(self, thought: list[Json]) -> bool:
        """Some templates would print a list of parts as Python does."""
        return f"'{PROBE}'" not in (text := self.try_render(thought)) and f'"{PROBE}"' not in text

    def _with_parts(self, message: Json) -> Json:
        thought = self._thought_as_part and message.get("reasoning_content")
        first, *others = IMAGE_MARK.split(message["content"])[::2]
        if self.images and others and message["role"] not in self._images_as_parts:
            first, others = self.images.spelling.join([first, *others]), []
        if not (thought or others or self._text_as_parts):
            return message | {"content": first}
        parts = [{"type": "thinking", "thinking": thought}] if thought else []
        parts += [{"type": "text", "text": first}] if first or not others else []
        for text in others:
            parts += [{"type": "image"}, *([{"type": "text", "text": text}] if text else [])]
        return message | {"content": parts}


def _read(path: str) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        if not path.lower().endswith(".json"):
            return text
        template = json.loads(text)
    except (OSError, ValueError) as error:
        raise SetupError(f"--chat-template: can't read {path}: {error}") from None
    match template:
        case {"chat_template": str(source)} if source:
            return source
        case {"chat_template": [*named]}:
            for each in named:
                match each:
                    case {"name": "default", "template": str(source)}:
                        return source
    raise SetupError(
        f"--chat-template: {path} has no default chat_template; "
        "give the chat_template.jinja that may lie beside it"
    )
