"""POST /v1/completions."""

import codecs
from typing import Any, ClassVar

from fastapi import APIRouter
from pydantic import Field, field_validator

from tokenwire import limits
from tokenwire.errors import invalid
from tokenwire.protocol import Event, Score
from tokenwire.request import Refused, Request
from tokenwire.validation import validate
from tokenwire_gateway.api.answer import Answer, Json
from tokenwire_gateway.api.call import CallDep
from tokenwire_gateway.api.openai import foreign, shapes
from tokenwire_gateway.api.openai.choices import Choices, token_name
from tokenwire_gateway.api.openai.requests import ChoicesCall
from tokenwire_gateway.web.bodies import request_body

router = APIRouter()


class CompletionRequest(ChoicesCall):
    """A call to continue one prompt or several."""

    unsupported: ClassVar = ChoicesCall.unsupported | {"add_special_tokens": (True,)}

    prompt: list[Any]
    max_tokens: int = Field(16, ge=0)
    n_predict: int | None = None
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool = False
    suffix: Refused = None

    @field_validator(
        "prompt",
        mode="before",
        json_schema_input_type=str | list[int] | list[str] | list[list[int]],
    )
    @classmethod
    def _one_prompt_or_many(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if several else [prompt]

    def requests(self, claimed: bool) -> list[Request]:
        """With `claimed`, the caller's token has a `max_tokens`, and that is the default."""
        if (count := len(self.prompt) * self.n) > limits.CHOICES:
            message = f"prompt: prompts times n may be at most {limits.CHOICES}, got {count}"
            raise invalid(message, "prompt")
        unset = "max_tokens" not in self.model_fields_set
        open_ended = unset and (claimed or self.n_predict == foreign.NO_LIMIT)
        options = {"max_tokens": None if open_ended else self.max_tokens, "echo": self.echo}
        scores = {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs}
        first = self.request(prompt=self.prompt[0], **options, **scores)
        # The options may be large, so they are checked once and shared.
        prompts = [validate(Request, {"prompt": prompt}).prompt for prompt in self.prompt[1:]]
        return [first, *(first.model_copy(update={"prompt": prompt}) for prompt in prompts)]


class _Choice:
    """One choice's unsent text and scores, and the offset that it has reached."""

    def __init__(self, request: Request) -> None:
        self.text: list[str] = []
        self.logprobs: dict[str, list[Any]] = _no_logprobs()
        continues = isinstance(request.prompt, str) and not request.echo
        self._offset = len(request.prompt or "") if continues else 0
        self._echoed = request.prompt if isinstance(request.prompt, str) else ""
        self._scored = request.wants_logprobs
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add_score(self, score: Score) -> None:
        self.logprobs["tokens"].append(token_name(score))
        self.logprobs["token_logprobs"].append(score["logprob"])
        self.logprobs["top_logprobs"].append(_alternatives(score))
        self.logprobs["text_offset"].append(self._advance(score))

    def take(self) -> Json:
        """All since the last call."""
        taken = {"text": "".join(self.text), "logprobs": self.logprobs if self._scored else None}
        self.text, self.logprobs = [], _no_logprobs()
        return taken

    def _advance(self, score: Score) -> int:
        offset = self._offset
        # A special token has text only where an echoed prompt spells it out.
        if not score.get("special") or self._echoed.startswith(token_name(score), offset):
            self._offset += len(self._utf8.decode(bytes(score["bytes"])))
        return offset


def _no_logprobs() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _alternatives(score: Score) -> dict[str, float | None] | None:
    if score["logprob"] is None:
        return None
    found: dict[str, float | None] = {}
    for each in (*score.get("top_logprobs", ()), score):  # of two that read alike, the likelier
        found.setdefault(token_name(each), each["logprob"])
    return found


class _Completions(Choices):
    """Translates generations into text completions."""

    prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, call: CompletionRequest, prompts: list[Request]) -> None:
        super().__init__(call, prompts)
        self._choices = [_Choice(request) for request in self.requests]

    def deltas(self, index: int, event: Event) -> list[Json]:
        choice, kind = self._choices[index], event["type"]
        if kind == "prompt_scores":
            for score in event["scores"]:
                choice.add_score(score)
        elif "logprob" in event:
            choice.add_score(event)  # type: ignore[arg-type]
        if text := event.get("prompt") or event.get("text"):
            choice.text.append(text)
        if self.streamed and kind == "done":
            return [self.choice(index, event)]
        has_news = choice.text or choice.logprobs["tokens"]
        return [choice.take()] if self.streamed and has_news else []

    def choice(self, index: int, done: Event) -> Json:
        return self._choices[index].take() | self.ending(index, done)


@router.post(
    "/v1/completions",
    openapi_extra=request_body(CompletionRequest),
    responses=shapes.responses(shapes.Completion, shapes.Completion),
)
async def create_completion(http: CallDep) -> Answer:
    """Continue one prompt or several."""
    call = await http.read(CompletionRequest)
    prompts = call.requests(claimed=http.caller.claims.max_tokens is not None)
    return await _Completions(call, prompts).answer(http)
