"""What the OpenAI routes take. docs/openai.md lists each parameter's fate."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, GetPydanticSchema, model_validator
from pydantic_core.core_schema import with_default_schema

from tokenwire import limits
from tokenwire.errors import invalid
from tokenwire.request import Lenient, Metadata, Options, Request
from tokenwire.validation import validate
from tokenwire_gateway.api.openai import foreign
from tokenwire_gateway.api.openai.constraints import Constraints

# For a field that clients send unasked: a value that makes no sense here counts as absent.
NEVER_REFUSED = GetPydanticSchema(
    lambda kind, schema_of: with_default_schema(schema_of(kind), default=None, on_error="default")
)
Effort = Annotated[str | None, Field(max_length=32), NEVER_REFUSED]


class StreamOptions(Lenient):
    include_usage: bool = False


class OpenAiCall(Options, Constraints):
    """The options that every OpenAI route takes."""

    unsupported: ClassVar = foreign.UNSUPPORTED

    stream: bool = False
    prompt_cache_key: Annotated[str | None, NEVER_REFUSED] = None
    user: Any = None

    @model_validator(mode="before")
    @classmethod
    def _from_other_servers(cls, fields: Any) -> Any:
        return foreign.translated(fields, cls.unsupported) if isinstance(fields, dict) else fields

    def request(self, **fields: Any) -> Request:
        """The generation that this call asks for, given the fields that its route translates."""
        names = {*Options.model_fields, "prompt_cache_key"}
        common = self.model_dump(include=names, exclude_unset=True)
        if constraint := self.constraint():
            common[constraint.option] = constraint.value
        return validate(Request, common | fields)

    def field_names(self) -> dict[str, str]:
        """This call's names for the options that a worker may find fault with."""
        constraint = self.constraint()
        return {constraint.option: constraint.source} if constraint else {}


class ChoicesCall(OpenAiCall):
    """What completions and chat have in common."""

    n: int = Field(1, ge=1, le=limits.CHOICES)
    best_of: int = 1
    metadata: Annotated[Metadata | None, NEVER_REFUSED] = None
    stream_options: StreamOptions = StreamOptions()
    stream_mode: Literal["block_append", "denoise"] = "block_append"

    @property
    def denoises(self) -> bool:
        return self.stream and self.stream_mode == "denoise"

    def request(self, **fields: Any) -> Request:
        if self.best_of > self.n:
            raise invalid(f"best_of: above n is not supported, got {self.best_of}", "best_of")
        request = super().request(drafts=self.denoises, metadata=self.metadata, **fields)
        if self.denoises and (request.echo or request.wants_logprobs):
            name = "echo" if request.echo else "logprobs"
            raise invalid(f"{name}: not supported with a stream_mode of denoise", name)
        return request
