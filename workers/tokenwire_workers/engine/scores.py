"""A token's logprob and its alternatives, as events carry them."""

import json
from typing import Any

from pydantic_core import to_json

from tokenwire import limits
from tokenwire.errors import invalid
from tokenwire.protocol import Score, scores_head
from tokenwire.request import Request
from tokenwire_workers.batch import SampledToken
from tokenwire_workers.engine.outbox import Outbox
from tokenwire_workers.text.lineage import cannot_continue
from tokenwire_workers.text.vocabulary import Vocabulary

_WHOLE_BYTES = 512 * 2**10  # a prompt's scores are one event if they fit this
_PIECE_BYTES = 16 * 2**10  # small, since a log is read hundreds of events at a time


def check_prompt_scores(prompt_tokens: int, top_logprobs: int) -> None:
    count = prompt_tokens * (1 + top_logprobs)
    if top_logprobs > limits.FREE_TOP_LOGPROBS and count > limits.PROMPT_SCORES:
        raise invalid(
            f"echo: with over {limits.FREE_TOP_LOGPROBS} alternatives to each token, a prompt may "
            f"have at most {limits.PROMPT_SCORES} logprobs, got {count}",
            "echo",
        )


class PromptScores:
    """Turns a prompt's scores into events. Where they are cut depends on the scores alone."""

    def __init__(self, outbox: Outbox, prompt_tokens: int) -> None:
        self._outbox = outbox
        self._total = prompt_tokens
        self._sent = 0
        self._held: list[str] = []  # as JSON
        self._held_bytes = 0

    @property
    def count(self) -> int:
        return self._sent + len(self._held)

    def replay(self, frame: str) -> None:
        """Go on after the last event of a log."""
        head = scores_head(frame)
        has_more = head.get("more")
        self._sent = head["offset"] + len(json.loads(frame)["scores"]) if has_more else self._total

    def add(self, score: Score) -> None:
        self._held.append(to_json(score).decode())
        self._held_bytes += len(self._held[-1])
        while self._held_bytes > (_PIECE_BYTES if self._sent else _WHOLE_BYTES):
            self._send(_PIECE_BYTES)
        if self._held and self.count == self._total:
            self._send(self._held_bytes)

    def _send(self, room: int) -> None:
        count, size = 1, len(self._held[0])
        while count < len(self._held) and size + len(self._held[count]) <= room:
            count, size = count + 1, size + len(self._held[count])
        more = json.dumps(self._sent + count < self._total)
        scores = ",".join(self._held[:count])
        fields = f'"offset":{self._sent},"more":{more},"scores":[{scores}]'
        self._outbox.emit_encoded("prompt_scores", fields)
        del self._held[:count]
        self._sent, self._held_bytes = self._sent + count, self._held_bytes - size


def describe_score(vocabulary: Vocabulary, sampled: SampledToken, with_top: bool) -> Score:
    assert sampled.token_id is not None
    score = _describe(vocabulary, sampled.token_id, sampled.logprob)
    if with_top:
        score["top_logprobs"] = [_describe(vocabulary, *other) for other in sampled.top]
    return score


def inherited_scores(token: dict[str, Any], request: Request) -> dict[str, Any]:
    """What `request` wants of the scores that an earlier reply has logged for a token."""
    if not request.wants_logprobs:
        return {}
    if "logprob" not in token or (request.top_logprobs and "top_logprobs" not in token):
        raise cannot_continue("that reply was made without the logprobs that this request asks for")
    scores: dict[str, Any] = {
        name: token[name] for name in ("bytes", "logprob", "special") if name in token
    }
    if request.top_logprobs:
        scores["top_logprobs"] = token["top_logprobs"][: request.top_logprobs]
    return scores


def _describe(vocabulary: Vocabulary, token: int, logprob: float | None) -> Score:
    score = Score(token_id=token, bytes=list(vocabulary.own_bytes(token)), logprob=logprob)
    if vocabulary.is_hidden(token):
        score["special"] = True
    return score
