"""One generation on a worker: takes its tokens, and makes the events that are to be published."""

import json
from collections.abc import Collection
from typing import Any

from pydantic_core import to_json

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim, Update
from tokenwire.errors import TokenwireError
from tokenwire.protocol import MASK_TEXT, FinishReason, Score, encode
from tokenwire_workers.sampling import Mask, SampledToken
from tokenwire_workers.text.detokenizer import Detokenizer, StopFilter, Vocabulary
from tokenwire_workers.text.grammar import Constraint
from tokenwire_workers.text.tag_parser import Parser

_HOLE = "\uffff"  # no character of any text, so that a stop string can't match inside a mask


def empty_update(claim: Claim, after: int) -> Update:
    return Update(
        address=claim.address, fence=claim.fence, after=after, events=[], tokens=0, record=[]
    )


def failed(update: Update, error: TokenwireError) -> Update:
    update["finish"] = error.code if error.code == "constraint_violation" else "error"
    update["error"] = to_json(error.fields()).decode()
    return update


class Reply:
    """Built from the claim alone, so it goes on exactly where another worker's left off."""

    def __init__(
        self,
        claim: Claim,
        prompt_ids: list[int],
        vocabulary: Vocabulary,
        stops: list[str],
        eos_ids: Collection[int],
        context: int,
        parser: Parser | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.claim = claim
        self.request = request = claim.request
        self.id = keys.id_of(claim.address)
        self.prompt_ids = prompt_ids
        self.token_ids: list[int] = []
        room = context - len(prompt_ids)
        self.max_tokens = room if request.max_tokens is None else min(room, request.max_tokens)
        self.needs_prompt_scores = request.echo and request.wants_logprobs
        self._vocabulary = vocabulary
        # Nothing can follow the EOS of a grammar.
        self.eos_ids = () if request.ignore_eos and not constraint else eos_ids
        self._parser = parser
        self._constraint = constraint
        self._text = Detokenizer(vocabulary, () if request.messages else prompt_ids)
        self._stops = StopFilter(stops)
        self._seq = claim.seq
        self._update = empty_update(claim, claim.seq)
        self._tail: dict[str, Any] | None = None
        self._repeats = 0
        # Only a diffusion decoder counts its passes: so far, and up to the last token.
        self.nfe = self.logged_nfe = 0
        for event in map(json.loads, claim.events):
            if event["type"] == "token":
                self._read(event["token_id"])
                self.nfe = self.logged_nfe = event.get("nfe", 0)
            elif event["type"] == "prompt_scores":
                self.needs_prompt_scores = False

    @property
    def finished(self) -> bool:
        return "finish" in self._update

    def start(self, weights: str) -> None:
        if self._seq == 0:
            echo = {"prompt": self._prompt_text()} if self.request.echo else {}
            self._emit("started", prompt_tokens=len(self.prompt_ids), **echo)
            prompt_ids = to_json(self.prompt_ids).decode()
            self.record(prompt_tokens=len(self.prompt_ids), prompt_ids=prompt_ids, weights=weights)
        self._finish_if_full()

    def add_prompt_scores(self, scores: list[SampledToken]) -> None:
        """`scores` are those of the prompt's tokens from the second on."""
        first = SampledToken(self.prompt_ids[0])
        self._emit("prompt_scores", scores=[self._score(drawn) for drawn in (first, *scores)])
        self.needs_prompt_scores = False
        self._finish_if_full()

    def banned_tokens(self) -> Mask | None:
        try:
            return self._constraint.banned() if self._constraint else None
        except TokenwireError as dead_end:
            self.fail(dead_end)
            return None

    def add(self, drawn: SampledToken) -> None:
        if drawn.token_id is None:
            self.fail(TokenwireError("engine_error", "the model's logits are not finite"))
            return
        fields = self._read(drawn.token_id)
        if drawn.logprob is not None:
            fields |= self._score(drawn)
        if self.nfe:
            fields["nfe"] = self.logged_nfe = self.nfe
        self._emit("token", **fields)
        if not self._update["tokens"] and self.claim.strikes:
            self.record(strikes=0, on_trial=0)
        self._update["tokens"] += 1
        if self._stops.stopped or self._has_made_its_one_call():
            self.finish("stop_sequence")
        elif drawn.token_id in self.eos_ids:
            self.finish("eos_token")
        elif self._repeats == self.request.max_repetition_run:
            self.finish("repetition")
        self._finish_if_full()
        if not self.nfe and len(self.token_ids) == self.request.max_nfe:  # a pass for each token
            self.finish("max_nfe")

    def would_stop(self, tokens: list[int | None]) -> bool:
        """Whether adding `tokens` is certain to reach a stop string."""
        if not self._stops.is_set:
            return False
        text = self._text.preview(tokens, _HOLE).rstrip("\ufffd")
        if self._parser:
            marked = not self._parser.markers.keys().isdisjoint(tokens)
            text = "" if marked else self._parser.peek(text)
        return self._stops.would_stop(text)

    def show_draft(self, tokens: list[int | None], mask_id: int) -> None:
        """`tokens` follow the final ones, with None for a hole."""
        text = self._text.preview(tokens, _HOLE)
        if self._parser:
            text = self._parser.ending_with(text, False).text
        self._update["draft"] = encode(
            "draft",
            id=self.id,
            text=self._stops.ending_with(text).replace(_HOLE, MASK_TEXT),
            token_ids=[mask_id if token is None else token for token in tokens],
            token_offset=len(self.token_ids),
            nfe=self.nfe,
        )

    def finish(self, reason: FinishReason) -> None:
        self._update.setdefault("finish", reason)

    def fail(self, error: TokenwireError) -> None:
        failed(self._update, error)

    def record(self, **fields: str | int) -> None:
        for field in fields.items():
            self._update["record"] += field

    def take_update(self) -> Update:
        """All that is new since the last call."""
        # The record keeps what is held back, so that `done` can be written without this worker.
        tail: dict[str, Any] = {"text": self._text.held}
        if self._parser:
            tail = self._parser.ending_with(tail["text"], self.finished).fields()
        tail["text"] = self._stops.ending_with(tail["text"])
        if self.nfe:
            tail["nfe"] = self.nfe
        if tail != self._tail:
            self._tail = tail
            self.record(tail=to_json(tail).decode()[1:-1])
        update, self._update = self._update, empty_update(self.claim, self._seq)
        return update

    def _read(self, token: int) -> dict[str, Any]:
        self._repeats = self._repeats + 1 if self.token_ids[-1:] == [token] else 1
        self.token_ids.append(token)
        if self._constraint:
            self._constraint.accept(token)
        text = self._text.add(token)
        if not self._parser:
            return {"token_id": token, "text": self._stops.add(text)}
        # Stop strings end the answer, but not the thinking before it or a tool's arguments.
        delta = self._parser.add(text + self._parser.markers.get(token, ""))
        return {"token_id": token, **delta.fields(), "text": self._stops.add(delta.text)}

    def _has_made_its_one_call(self) -> bool:
        unchecked = not (self.request.parallel_tool_calls or self._constraint)
        return unchecked and self._parser is not None and self._parser.closed_calls > 0

    def _finish_if_full(self) -> None:
        if len(self.token_ids) >= self.max_tokens and not self.needs_prompt_scores:
            self.finish("max_length")

    def _emit(self, kind: str, **fields: Any) -> None:
        self._seq += 1
        self._update["events"].append(encode(kind, id=self.id, seq=self._seq, **fields))

    def _score(self, drawn: SampledToken) -> Score:
        def plain(token: int, logprob: float | None) -> Score:
            own = list(self._vocabulary.own_bytes(token))
            score = Score(token_id=token, bytes=own, logprob=logprob)
            if self._vocabulary.is_hidden(token):
                score["special"] = True
            return score

        assert drawn.token_id is not None
        score = plain(drawn.token_id, drawn.logprob)
        if self.request.top_logprobs:
            score["top_logprobs"] = [plain(*other) for other in drawn.top]
        return score

    def _prompt_text(self) -> str:
        if isinstance(self.request.prompt, str):
            return self.request.prompt
        text = Detokenizer(self._vocabulary)
        return "".join(map(text.add, self.prompt_ids)) + text.held
