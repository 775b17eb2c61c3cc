"""What a call for a Message holds, and the chat request that it amounts to."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from tokenwire import limits
from tokenwire.errors import invalid
from tokenwire.request import (
    Function,
    GrammarText,
    Lenient,
    Metadata,
    Options,
    Refused,
    Request,
    Schema,
    StopString,
    Tool,
    ToolName,
)
from tokenwire.validation import validate
from tokenwire_gateway.api.anthropic.content import (
    Blocks,
    MessageParam,
    ToolChangeBlock,
    TurnConfig,
    as_messages,
)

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
    input_examples: list[dict[str, Any]] = Field([])

    def tool(self) -> Tool:
        fields = self.model_dump(exclude={"input_schema", "input_examples"})
        if self.input_examples:  # chat templates have no other place for them
            examples = f"Examples of its input: {to_json(self.input_examples).decode()}"
            fields["description"] = f"{self.description or ''}\n{examples}".lstrip()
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
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    budget_tokens: int | None = Field(None, ge=0, lt=2**31)


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None


class CountRequest(Options):
    """A conversation, and all else that goes into its prompt."""

    messages: list[MessageParam] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Blocks = Field([])
    stop_sequences: list[StopString] = Field([], max_length=limits.STOP_STRINGS)
    tools: list[Annotated[MessageTool, BeforeValidator(_clients_own)]] = Field(
        [], max_length=limits.TOOLS
    )
    tool_choice: MessageToolChoice = MessageToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`
    metadata: Metadata | None = None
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

    @property
    def user(self) -> object:
        return (self.metadata or {}).get("user_id")

    def chat_request(self) -> Request:
        alike = {*Options.model_fields, "metadata", "chat_template_kwargs", "regex", "grammar"}
        messages = as_messages(self.system, self.messages)
        goes_on = any(last.role == "assistant" and not last.tool_calls for last in messages[-1:])
        format = self.output_config.format or self.output_format
        translated = {
            "messages": messages,
            "continue_final_message": goes_on,
            "stop": self.stop + self.stop_sequences,
            "tools": [tool.tool() for tool in self._offered_tools()],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "json_schema": format.schema_ if format else None,
            "reasoning_effort": self._effort(),
        }
        if self.thinking and (budget := self.thinking.budget_tokens) is not None:
            if self.thinking_budget not in (None, budget):
                name = "thinking.budget_tokens"
                raise invalid(f"{name}: differs from thinking_budget, which means the same", name)
            translated["thinking_budget"] = budget
        if self.max_tokens == 0:  # it warms the cache; a prompt is computed only for a token's sake
            translated["max_tokens"] = 1
        return validate(Request, self.model_dump(include=alike, exclude_unset=True) | translated)

    def _offered_tools(self) -> list[MessageTool]:
        """`tools`, as the conversation has since added to them and withdrawn them."""
        tools, withdrawn = list(self.tools), {}
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, ToolChangeBlock):
                name, defined = block.tool.get("name"), block.tool.get("definition")
                if isinstance(defined, dict) and defined.get("type") in (None, "custom"):
                    tools.append(validate(MessageTool, defined))
                    name = tools[-1].name
                withdrawn[str(name)] = block.type == "tool_removal"
        latest = {tool.name: tool for tool in tools}.values() if withdrawn else tools
        return [tool for tool in latest if not withdrawn.get(tool.name)]

    def _effort(self) -> str | None:
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        effort = next((each.effort for each in reversed(configs) if each.effort), None)
        if self.thinking is None:
            return effort
        return "none" if self.thinking.type == "disabled" else effort or "medium"


class MessageRequest(CountRequest):
    """A call to create a message."""

    max_tokens: int = Field(ge=0)
    stream: bool = False
