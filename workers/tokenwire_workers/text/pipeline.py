"""All that a worker does with text for one model: prompts in, constraints and deltas out."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from tokenwire.bus.messages import Claim
from tokenwire_workers.text.grammar import Constraint, GrammarCompiler
from tokenwire_workers.text.parser_choice import ParserFactory
from tokenwire_workers.text.prompts import PromptEncoder
from tokenwire_workers.text.stream import TextStream
from tokenwire_workers.text.vocabulary import Vocabulary


class TextModel(Protocol):
    """What the pipeline must know of a model."""

    @property
    def tokenizer(self) -> Any: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def eos_ids(self) -> Collection[int]: ...
    @property
    def closing_id(self) -> int | None: ...


class Prepared(NamedTuple):
    prompt_ids: list[int]
    text: TextStream
    constraint: Constraint | None


class TextPipeline:
    """Gives each claim its prompt's ids, its constraint, and the stream that reads its reply."""

    def __init__(
        self,
        model: TextModel,
        context: int,
        template_file: str | None = None,
        reply_format: str = "auto",
    ) -> None:
        tokenizer, eos_ids = model.tokenizer, model.eos_ids
        self.vocabulary = Vocabulary(tokenizer, eos_ids)
        self._prompts = PromptEncoder(
            tokenizer, model.vocab_size, context, template_file, model.closing_id
        )
        self._grammars = GrammarCompiler(tokenizer, model.vocab_size, eos_ids)
        self._parsers = ParserFactory(tokenizer, self.vocabulary, eos_ids)
        self.has_chat_template = self._prompts.has_template
        self.tool_form = "json-tags"
        self.thinking_form = "<think>"

    def prepare(self, claim: Claim) -> Prepared:
        request = claim.request
        prompt_ids = claim.prompt_ids or self._prompts.encode(request)
        if request.count_only:
            return Prepared(prompt_ids, TextStream(self.vocabulary), None)
        constraint = self._grammars.compile(request)
        text = TextStream(
            self.vocabulary,
            context=() if request.messages else prompt_ids,
            stops=self._prompts.stops(request),
            parser=self._parsers.choose(claim, prompt_ids, constrained=constraint is not None),
        )
        return Prepared(prompt_ids, text, constraint)
