"""The content blocks of a conversation, and the chat messages that they amount to."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from tokenwire.content import Part, Text, Unread, attached, joined, numbered, of_type, placed
from tokenwire.request import Lenient, Message, Role, ToolCall

# Claude Code opens its system prompt with this line. It changes, so no prefix would cache.
_BILLING = "x-anthropic-billing-header:"
_SIGNED = "dG9rZW53aXJl"  # starts a signature, so that the whole is base64, as Anthropic's are

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class OtherBlock(Lenient):
    """Of a type that only Anthropic's servers make or read. The known types derive from it."""

    type: str

    def parts(self) -> list[Part]:
        return [of_type(self.type, "a block")]


class TextBlock(OtherBlock):
    text: str

    def parts(self) -> list[Part]:
        return [Text(self.text)]


class Source(Lenient):
    type: str
    data: str = ""
    media_type: str = "application/pdf"
    content: "Blocks" = Field([])


class ImageBlock(OtherBlock):
    source: Source

    def parts(self) -> list[Part]:
        return [attached(self.source.data, "image/*")]


class DocumentBlock(OtherBlock):
    source: Source
    title: str | None = None
    context: str | None = None

    def parts(self) -> list[Part]:
        source, about = self.source, _texts(self.title, self.context)
        if source.type == "text":
            return about + _texts(source.data)
        if source.type == "content":
            return about + _parts(source.content)
        if source.type == "base64":
            return [*about, attached(source.data, source.media_type)]
        return [*about, Unread("a document that was given by a URL or an id, and not as data")]


class SearchResultBlock(OtherBlock):
    title: str = ""
    source: str = ""
    content: "Blocks"

    def parts(self) -> list[Part]:
        return _texts(self.title, self.source) + _parts(self.content)


class CompactionBlock(OtherBlock):
    content: str = ""

    def parts(self) -> list[Part]:
        return _texts(self.content)


class ToolReferenceBlock(OtherBlock):
    tool_name: str

    def parts(self) -> list[Part]:
        return _texts(f"The tool {self.tool_name} can be called.")


class _NoContent(OtherBlock):
    def parts(self) -> list[Part]:
        return []


class ToolChangeBlock(_NoContent):
    tool: dict[str, Any]


class ThinkingBlock(_NoContent):
    thinking: str = ""
    signature: str = ""

    @property
    def thought(self) -> str:
        if not self.thinking and self.signature.startswith(_SIGNED):
            with suppress(ValueError):  # a damaged signature holds none
                return b64decode(self.signature.removeprefix(_SIGNED)).decode()
        return self.thinking


def signature_with(thinking: str) -> str:
    """A thinking block's signature, which carries to the next turn what isn't shown."""
    return _SIGNED + b64encode(thinking.encode()).decode()


class ToolUseBlock(_NoContent):
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> ToolCall:
        return ToolCall.of(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class ToolResultBlock(_NoContent):
    tool_use_id: str
    content: "Blocks" = Field([])
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"

    def message(self) -> Message:
        mark = Text("Error: " * (self.is_error or self.status == "failed"))
        parts = joined([mark, *joined(_parts(self.content), "\n")], "")
        return Message(role="tool", tool_call_id=self.tool_use_id, content=parts)


_TAGS = {"redacted_thinking": "thinking", "tool_addition": "tools", "tool_removal": "tools"}
_TAGS |= {kind: kind for kind in ("text", "image", "document", "search_result", "compaction")}
_TAGS |= {kind: kind for kind in ("tool_reference", "thinking", "tool_use", "tool_result")}
_ROLES = {ThinkingBlock: "assistant", ToolUseBlock: "assistant", ToolResultBlock: "user"}


def _tag(block: Any) -> str:
    return _TAGS.get(str(block.get("type")), "other") if isinstance(block, dict) else "other"


def _text_or_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Block = Annotated[
    Annotated[TextBlock, Tag("text")]
    | Annotated[ImageBlock, Tag("image")]
    | Annotated[DocumentBlock, Tag("document")]
    | Annotated[SearchResultBlock, Tag("search_result")]
    | Annotated[CompactionBlock, Tag("compaction")]
    | Annotated[ToolReferenceBlock, Tag("tool_reference")]
    | Annotated[ToolChangeBlock, Tag("tools")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")]
    | Annotated[OtherBlock, Tag("other")],
    Discriminator(_tag),
]
Blocks = Annotated[
    list[Block],
    BeforeValidator(_text_or_blocks, json_schema_input_type=str | list[dict[str, Any]]),
]


class TurnConfig(Lenient):
    effort: Effort | None = None


class MessageParam(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field([])
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="after")
    def _fits_the_role(self) -> Self:
        if self.role != "system" and (own := self.model_fields_set - {"role", "content"}):
            raise ValueError(f"only a system message may have {min(own)}")
        if "content" not in self.model_fields_set and not self.output_config.effort:
            raise ValueError("content: required")
        for block in self.content:
            if (role := _ROLES.get(type(block), self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message of the {role}")
        return self


def as_messages(system: Blocks, messages: list[MessageParam]) -> list[Message]:
    prompt = joined(filter(None, map(_unbilled, _parts(system))), "\n")
    chat = [Message(role="system", content=prompt)] if prompt else []
    newest = max((n for n, each in enumerate(messages) if each.role == "user"), default=0)
    shown: list[tuple[MessageParam, Sequence[Part]]] = []
    for number, message in enumerate(messages):
        within = f"messages.{number}.content"
        parts = placed(_parts(message.content), within=within, earlier=number < newest)
        cleared = message.clear_at == "next_user_message" and number < newest
        if message.role != "system" or (parts and not cleared):
            shown.append((message, parts))
    # Messages in a row of one role are one turn.
    for role, run in groupby(shown, lambda each: each[0].role):
        turn = list(run)
        blocks = [block for message, _ in turn for block in message.content]
        chat += _turn(role, blocks, [part for _, parts in turn for part in parts])
    return chat


def _turn(role: Role, blocks: list[Block], parts: list[Part]) -> Iterator[Message]:
    results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
    yield from results
    for part in parts if results else ():
        if isinstance(part, Unread) and not part.is_image:
            part.earlier = True  # Claude Code puts a PDF that its tool has read beside the result
    if (content := joined(parts, "\n")) or not results:
        thoughts = [block.thought for block in blocks if isinstance(block, ThinkingBlock)]
        calls = [block.call() for block in blocks if isinstance(block, ToolUseBlock)] or None
        thought = "\n".join(filter(None, thoughts)) or None
        yield Message(role=role, content=content, reasoning_content=thought, tool_calls=calls)


def _parts(blocks: list[Block]) -> list[Part]:
    return numbered(block.parts() for block in blocks)


def _texts(*texts: str | None) -> list[Part]:
    return [Text(text) for text in texts if text]


def _unbilled(part: Part) -> Part | None:
    if isinstance(part, Text) and part.text.startswith(_BILLING):
        part = Text(part.text.partition("\n")[2])
    return None if part == Text("") else part
