"""What the upstream decoder asks of a server."""

from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tokenwire.request import Request
from tokenwire_workers.batch import SampledToken

# vLLM's engine crashes on a longer list of allowed or of biased tokens.
MOST_LISTED_TOKENS = 1024


class Description(NamedTuple):
    """What a server says of its model."""

    model: str
    context: int
    slots: int


@dataclass(frozen=True, kw_only=True)
class UpstreamCall:
    """One request to the server: continue these ids."""

    token_ids: list[int]
    max_tokens: int
    sampling: dict[str, Any]  # every option, since a server has defaults of its own
    seed: int
    refusals: int = 0  # of tokens that were drawn at this position
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed: Collection[int] = ()  # if any, nothing else may be drawn
    banned: Collection[int] = ()
    fitting: Collection[int] = ()  # to be allowed instead, by a server that can ban nothing
    needs_early_count: bool = False  # of cached tokens, since the call may be dropped unfinished
    top_logprobs: int | None = None  # None asks for no logprobs at all
    ignore_eos: bool = False
    tenant: str = ""
    reply: str = ""  # the same for all of a generation's calls
    slot: int | None = None  # of llama-server, if it is not to choose
    reusable: int | None = None  # the most tokens that may come from its cache


class Output(NamedTuple):
    """What a server has newly said in answer to a call."""

    tokens: list[SampledToken]
    cached_tokens: int | None = None
    prompt_scores: list[SampledToken] | None = None
    scores_before: int = 0  # that the call has given already


class Server(Protocol):
    """One kind of server's API."""

    name: str

    async def describe(self) -> Description:
        """Raises `EngineFailure` unless the server is ready to decode."""

    async def detokenize(self, token_ids: list[int]) -> str:
        """The text that the server's own tokenizer reads in these ids."""

    def check(self, request: Request) -> None:
        """Raise a `TokenwireError` that names an option which the server can't honour."""

    def check_inheritance(self, sampling: dict[str, Any], is_fork: bool) -> None:
        """Refuse to go on from an earlier reply's tokens, where the rest would not be exact."""

    def stream(self, call: UpstreamCall) -> AsyncGenerator[Output]:
        """The call's tokens. It may end early after any of them: the decoder then calls again."""

    def score_prompt(self, call: UpstreamCall) -> AsyncGenerator[Output]:
        """The scores of the call's own ids, from the second on."""
