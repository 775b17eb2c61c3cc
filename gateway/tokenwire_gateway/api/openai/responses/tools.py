"""The tools of a Response. The model knows only functions, so each is shown to it as one."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from tokenwire import limits
from tokenwire.errors import invalid
from tokenwire.request import GrammarText, Lenient, ToolMode, ToolName
from tokenwire_gateway.api.answer import Json
from tokenwire_gateway.api.openai.chat import ChatFunction, tag_choice

# Only OpenAI's servers run these, or only its models know them. A dated name has one as its stem.
_BUILT_IN = (
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
    "video_read",
    "web_search",
)


class FunctionTool(ChatFunction):
    type: Literal["function"]


class InputFormat(Lenient):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: GrammarText | None = None


class CustomTool(Lenient):
    """A tool that takes one text."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: InputFormat | None = None


class Namespace(Lenient):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


def _without_built_in(tools: Any) -> Any:
    if not isinstance(tools, list):
        return tools
    return [tool for tool in tools if not _type_of(tool).startswith(_BUILT_IN)]


def _type_of(value: Any) -> str:
    return str(value.get("type")) if isinstance(value, dict) else ""


def _one_of(*kinds: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if isinstance(value, dict) and _type_of(value) not in kinds:
            raise ValueError(f"the type {_type_of(value)[:40]!r} is not supported")
        return value

    return BeforeValidator(check)


ResponseTool = Annotated[
    FunctionTool | CustomTool | Namespace,
    Field(discriminator="type"),
    _one_of("function", "custom", "namespace"),
]
Tools = Annotated[
    list[ResponseTool], Field(max_length=limits.TOOLS), BeforeValidator(_without_built_in)
]


class NamedTool(ChatFunction):
    """A choice of one tool. It may repeat the tool's definition, but only its name counts."""

    type: Literal["function", "custom", "namespace"]
    namespace: str | None = None


class AllowedResponseTools(Lenient):
    type: Literal["allowed_tools"]
    mode: ToolMode = "auto"
    tools: Annotated[
        list[NamedTool], Field(max_length=limits.TOOLS), BeforeValidator(_without_built_in)
    ]


Choice = Annotated[
    Annotated[ToolMode, Tag("mode")]
    | Annotated[NamedTool, Tag("tool")]
    | Annotated[AllowedResponseTools, Tag("allowed")],
    Discriminator(tag_choice),
    _one_of("function", "custom", "namespace", "allowed_tools"),
]


def function_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool."""
    return f"{namespace}.{name}" if namespace else name


def listed(tools: Sequence[FunctionTool | CustomTool | Namespace]) -> list[Json]:
    """Tools as a Response repeats them. A function has all its fields, null or not."""
    return [
        tool.model_dump(exclude={"tools"}, exclude_none=isinstance(tool, CustomTool))
        | ({"tools": listed(tool.tools)} if isinstance(tool, Namespace) else {})
        for tool in tools
    ]


def by_function_name(tools: list[Json]) -> dict[str, Json]:
    """The listed tools, with those of a namespace brought out of it."""
    found: dict[str, Json] = {}
    for tool in tools:
        if tool["type"] != "namespace":
            found[tool["name"]] = tool
        for index, member in enumerate(tool.get("tools", ())):
            # What the namespace is for is said once, not with each of its tools.
            about = [tool["description"] if index == 0 else None, member.get("description")]
            own = {"namespace": tool["name"], "description": "\n".join(filter(None, about)) or None}
            found[function_name(member["name"], tool["name"])] = member | own
    return found


def chat_options(tools: list[Json], choice: Choice) -> Json:
    """`tools` and `tool_choice` as a chat request has them."""
    offered = by_function_name(tools)
    if len(offered) > limits.TOOLS:
        most = f"at most {limits.TOOLS} with those of namespaces"
        raise invalid(f"tools: may be {most}, got {len(offered)}", "tools")
    mode: str | Json
    if isinstance(choice, str):
        names, mode = set(offered), choice
    elif isinstance(choice, AllowedResponseTools):
        names, mode = {name for each in choice.tools for name in _meant(each, offered)}, choice.mode
    elif len(meant := _meant(choice, offered)) == 1:
        names, mode = set(offered), {"function": {"name": meant[0]}}
    else:
        names, mode = set(meant), "required"
    functions = [_function(name, tool) for name, tool in offered.items() if name in names]
    return {"tools": [{"function": each} for each in functions], "tool_choice": mode}


def _meant(named: NamedTool, offered: dict[str, Json]) -> list[str]:
    exact = function_name(named.name, named.namespace)
    if named.type != "namespace" and exact in offered:
        return [exact]
    field = "namespace" if named.type == "namespace" else "name"
    if names := [name for name, tool in offered.items() if tool.get(field) == exact]:
        return names
    raise invalid(f"tool_choice: needs the tool {exact[:128]!r} in tools", "tool_choice")


def _function(name: str, tool: Json) -> Json:
    function = {"name": name, "description": tool.get("description")}
    if tool["type"] == "function":
        return function | {"parameters": tool["parameters"], "strict": tool["strict"]}
    text: Json = {"type": "string"}
    form = tool.get("format", {})
    if "definition" in form and form.get("syntax") == "regex":
        text["pattern"] = f"^(?:{form['definition']})$"
    elif "definition" in form:  # a JSON schema can't hold a string to a grammar
        text["description"] = f"Must fit this Lark grammar:\n{form['definition']}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function | {"parameters": parameters, "strict": True}
