"""What a call for a Message holds, and the chat request that it amounts to."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokenwire import limits
from tokenwire.errors import invalid
from tokenwire.request import (
    ChatId,
    Function,
    GrammarText,
    Lenient,
    Metadata,
    Options,
    Refused,
    Request,
    Schema,
    Tool,
    ToolName,
    Truncation,
)
from tokenwire.validation import validate
from tokenwire_gateway.api.anthropic.content import MessageParam, TextBlocks, as_messages

# The route's names for the options that a worker may find fault with.
FIELD_NAMES = {"json_schema": "output_config.format", "stop": "stop_sequences"}


def _clients_own(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
        raise ValueError(f"tools of type {str(tool['type'])[:40]!r} are not supported")
    return tool


class MessageTool(Lenient):
    name: ToolName
    description: str | None = None
    input_schema: Schema
    strict: bool | None = None

    def tool(self) -> Tool:
        fields = self.model_dump(exclude={"input_schema"})
        return Tool(function=Function(parameters=self.input_schema, **fields))


class MessageToolChoice(Lenient):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Tool:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if not self.name:
            raise invalid("tool_choice.name: required", "tool_choice.name")
        return Tool(function=Function(name=self.name))


class Thinking(Lenient):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Lenient):
    format: OutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class CountRequest(Options):
    """A conversation, and all else that goes into its prompt."""

    messages: list[MessageParam] = Field(min_length=1, max_length=limits.MESSAGES)
    system: TextBlocks = Field([])
    stop_sequences: list[Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]] = (
        Field([], max_length=limits.STOP_STRINGS)
    )
    tools: list[Annotated[MessageTool, BeforeValidator(_clients_own)]] = Field(
        [], max_length=limits.TOOLS
    )
    tool_choice: MessageToolChoice = MessageToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`
    metadata: Metadata | None = None
    chat: ChatId | None = None
    truncation: Truncation = "disabled"
    chat_template_kwargs: dict[str, Any] | None = None
    regex: GrammarText | None = None
    grammar: GrammarText | None = None
    json_schema: Refused = None
    response_format: Refused = None
    structured_outputs: Refused = None
    guided_json: Refused = None
    guided_regex: Refused = None
    guided_choice: Refused = None
    guided_grammar: Refused = None
    compaction: Refused = None
    container: Refused = None
    mcp_servers: Refused = None
    thread: Refused = None

    def chat_request(self) -> Request:
        alike = {*Options.model_fields, "metadata", "chat", "truncation", "chat_template_kwargs"}
        alike |= {"regex", "grammar"}
        messages = as_messages(self.system, self.messages)
        goes_on = messages[-1].role == "assistant" and not messages[-1].tool_calls
        format = self.output_config.format or self.output_format
        translated = {
            "messages": messages,
            "continue_final_message": goes_on,
            "stop": self.stop + self.stop_sequences,
            "tools": [tool.tool() for tool in self.tools],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "json_schema": format.schema_ if format else None,
            "reasoning_effort": self._effort(),
        }
        return validate(Request, self.model_dump(include=alike, exclude_unset=True) | translated)

    def _effort(self) -> str | None:
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"


class MessageRequest(CountRequest):
    """A call to create a message."""

    max_tokens: int = Field(ge=1)
    stream: bool = False
