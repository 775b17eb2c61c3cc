"""What to embed or rerank. A call is cut into *pieces*, each of which is one job."""

from typing import Literal

from pydantic import BaseModel

from tokenwire.errors import TokenwireError, invalid
from tokenwire.jobs import Kind
from tokenwire.request import Truncation
from tokenwire.tracing import Attributes

# Limits on one call. The first two are OpenAI's.
INPUTS = 2048
TOKENS = 300_000
INPUT_CHARACTERS = 1_000_000
QUERY_CHARACTERS = 16_384

InputType = Literal["query", "document"]

_KINDS = {
    "generate": ("a model that generates text", "/v1/chat/completions"),
    "embed": ("an embedding model", "/v1/embeddings"),
    "rerank": ("a reranking model", "/v1/rerank"),
}


class Piece(BaseModel):
    """Its result is each input's float32 values in base64, with spaces between.

    With `plan`, the inputs are only checked, and the result is a `Plan`.
    """

    inputs: list[str]
    query: str | None = None  # to rerank them for
    input_type: InputType | None = None
    dimensions: int | None = None
    truncation: Truncation | None = None
    plan: bool = False

    @property
    def job(self) -> Kind:
        return "embed" if self.query is None else "rerank"

    @property
    def attributes(self) -> Attributes:
        return {"gen_ai.operation.name": "embeddings" if self.job == "embed" else "rerank"}


class Plan(BaseModel):
    """How a worker would have a large call cut."""

    pieces: list[list[int]]  # the indices of each one's inputs
    weights: str  # all must run on these: vectors of other weights can't be compared with theirs


def name_of(kind: Kind) -> str:
    return _KINDS[kind][0]


def wrong_kind(model: str, kind: Kind, wanted: Kind) -> TokenwireError:
    name, route = _KINDS[kind]
    return invalid(f"model: {model!r} is {name}, for {route}, not {name_of(wanted)}", "model")
