"""What the OpenAI routes take. docs/openai.md lists each parameter's fate."""

from typing import Any, Literal

from pydantic import Field

from tokenwire import limits
from tokenwire.errors import invalid
from tokenwire.request import Lenient, Options, Request, Schema
from tokenwire.validation import validate


class SchemaFormat(Lenient):
    name: str | None = None
    schema_: Schema | None = Field(None, alias="schema")


class ResponseFormat(Lenient):
    """The form that a reply must have: any text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    def constraint(self, field: str = "response_format") -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.schema_ is None:
            raise invalid(f"{field}: the type json_schema needs a schema", field)
        return self.json_schema.schema_


class StreamOptions(Lenient):
    include_usage: bool = False


class Call(Options):
    """The options that every OpenAI route takes."""

    stream: bool = False

    def request(self, **fields: Any) -> Request:
        """The generation that this call asks for, given the fields that its route translates."""
        common = self.model_dump(include=set(Options.model_fields), exclude_unset=True)
        return validate(Request, common | fields)


class ChoicesCall(Call):
    """What completions and chat have in common."""

    n: int = Field(1, ge=1, le=limits.CHOICES)
    stream_options: StreamOptions = StreamOptions()
    stream_mode: Literal["block_append", "denoise"] = "block_append"
    response_format: ResponseFormat = ResponseFormat(type="text")

    @property
    def denoises(self) -> bool:
        return self.stream and self.stream_mode == "denoise"

    def request(self, **fields: Any) -> Request:
        schema = self.response_format.constraint()
        request = super().request(json_schema=schema, drafts=self.denoises, **fields)
        if self.denoises and (request.echo or request.wants_logprobs):
            name = "echo" if request.echo else "logprobs"
            raise invalid(f"{name}: not supported with a stream_mode of denoise", name)
        return request
