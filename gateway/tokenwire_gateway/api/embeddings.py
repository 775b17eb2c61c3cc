"""/v1/embeddings in OpenAI's form, and /v1/rerank in Cohere's."""

import asyncio
import base64
import math
import secrets
import struct
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field, field_validator

from tokenwire import limits, pieces
from tokenwire.errors import TokenwireError, invalid, unavailable
from tokenwire.pieces import InputType, Piece
from tokenwire.request import Lenient, Refused, Truncation
from tokenwire_gateway.access.caller import Caller
from tokenwire_gateway.streams.events import Turns
from tokenwire_gateway.streams.generations import Generations
from tokenwire_gateway.streams.pieces import PiecewiseCall
from tokenwire_gateway.web.bodies import (
    json_response,
    read_body,
    read_fields,
    request_body,
    validate_body,
)
from tokenwire_gateway.web.dependencies import CallerDep, GenerationsDep

router = APIRouter()

_Text = Annotated[str, Field(min_length=1, max_length=pieces.INPUT_CHARACTERS)]


def _text_of(document: Any) -> Any:
    is_plain = isinstance(document, dict) and document.keys() == {"text"}
    return document["text"] if is_plain else document


class _Body(Lenient):
    model: str | None = None
    truncation: Truncation | None = None
    subject: str | None = None


class EmbeddingRequest(_Body):
    input: list[_Text] = Field(min_length=1, max_length=pieces.INPUTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, lt=2**31)
    input_type: InputType | None = None
    user: str | None = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given


class RerankRequest(_Body):
    rank_fields: list[Literal["text"]] = Field([])  # first, as the cause of what `documents` refuse
    query: str = Field(min_length=1, max_length=pieces.QUERY_CHARACTERS)
    documents: list[Annotated[_Text, BeforeValidator(_text_of)]] = Field(
        min_length=1, max_length=pieces.INPUTS
    )
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    max_tokens_per_doc: Refused = None
    max_chunks_per_doc: Refused = None


def _refuse_token_ids(fields: dict[str, Any]) -> None:
    """Before the limit on a body's values, whose refusal would not say what to do."""
    given = fields.get("input")
    while isinstance(given, list) and given:
        if type(given := given[0]) is int:
            advice = "send text (in LangChain, set check_embedding_ctx_length=False)"
            raise invalid(f"input: token ids would be another tokenizer's; {advice}", "input")


@router.post("/v1/embeddings", openapi_extra=request_body(EmbeddingRequest))
async def embeddings(http: Request, generations: GenerationsDep, caller: CallerDep) -> Response:
    """A vector for each input."""
    fields = await read_fields(http)
    _refuse_token_ids(fields)
    body = await validate_body(EmbeddingRequest, fields)
    caller = caller.acting_as(body.subject).for_user(body.user)
    options = body.model_dump(include={"input_type", "dimensions", "truncation"})
    piece = Piece(inputs=body.input, **options)
    model, values, usage = await _run(http, generations, caller, body.model, piece)
    turns, data = Turns(), []
    for index, encoded in enumerate(values):
        vector = encoded if body.encoding_format == "base64" else _floats(encoded)
        data.append({"object": "embedding", "index": index, "embedding": vector})
        await turns.yield_if_due()
    return await json_response({"object": "list", "data": data, "model": model, "usage": usage})


@router.post("/v1/rerank", openapi_extra=request_body(RerankRequest))
@router.post("/v2/rerank", openapi_extra=request_body(RerankRequest))
async def rerank(http: Request, generations: GenerationsDep, caller: CallerDep) -> Response:
    """The documents by their relevance to the query, best first."""
    body = await read_body(http, RerankRequest)
    caller = caller.acting_as(body.subject)
    if len(body.query) * len(body.documents) > limits.MESSAGE_BYTES:
        message = f"its length times the documents may be at most {limits.MESSAGE_BYTES}"
        raise invalid(f"query: {message}", "query")
    piece = Piece(inputs=body.documents, query=body.query, truncation=body.truncation)
    model, values, usage = await _run(http, generations, caller, body.model, piece)
    logits = [_floats(encoded)[0] for encoded in values]
    results = [
        {"index": index, "relevance_score": _sigmoid(logits[index])}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in sorted(range(len(logits)), key=lambda index: -logits[index])[: body.top_n]
    ]
    id = f"rerank_{secrets.token_hex(12)}"
    return await json_response({"id": id, "model": model, "results": results, "usage": usage})


async def _run(
    http: Request, generations: Generations, caller: Caller, name: str | None, whole: Piece
) -> tuple[str, list[str], dict[str, int]]:
    """The model, each input's values, and the usage. A hang-up stops what is left to do."""
    caller.check_generation(None)
    model = await generations.pool.resolve(await generations.model_for(caller, name), whole.job)
    caller.choose_model(model)
    await http.state.held.aclose()  # a large body's place, which its key's other calls may need
    work = PiecewiseCall(generations, caller, model, whole)
    endings = {
        "the client has left": http.receive,
        "the gateway is shutting down": generations.drain_expired.wait,
    }

    async def fail_if(reason: str) -> None:
        await endings[reason]()
        raise unavailable(reason)

    try:
        async with asyncio.TaskGroup() as group:
            watchers = [group.create_task(fail_if(reason)) for reason in endings]
            await work.run()
            for watcher in watchers:
                watcher.cancel()
    except* TokenwireError as failures:
        failure: BaseException = failures
        while isinstance(failure, BaseExceptionGroup):
            failure = failure.exceptions[0]
        raise failure from None
    return model, work.values, {"prompt_tokens": work.tokens, "total_tokens": work.tokens}


def _floats(encoded: str) -> tuple[float, ...]:
    data = base64.b64decode(encoded)
    return struct.unpack(f"<{len(data) // 4}f", data)


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))
