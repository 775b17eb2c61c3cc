"""All that a worker does with text for one model: prompts in, constraints and deltas out."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire_workers.text.constraints.compiler import GrammarCompiler
from tokenwire_workers.text.constraints.constraint import Constraint
from tokenwire_workers.text.format_choice import choose_format, named
from tokenwire_workers.text.forms import FIRST_RELEASE, ReplyFormat
from tokenwire_workers.text.parsing.factory import ParserFactory
from tokenwire_workers.text.prompting.encoder import PromptEncoder
from tokenwire_workers.text.prompting.renderer import Renderer
from tokenwire_workers.text.prompting.template import ChatTemplate
from tokenwire_workers.text.prompting.tokenizing import BoundedTokenizer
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
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """`vocabulary` is the model's, if that has been built already."""
        tokenizer, eos_ids = model.tokenizer, model.eos_ids
        template = ChatTemplate(tokenizer, template_file)
        declared = getattr(tokenizer, "response_template", None)
        self._format, shows_tools = choose_format(template, reply_format, declared)
        calls, thinking = self._format.calls, self._format.thinking
        self.has_chat_template = not template.is_transcript
        self.tool_form = calls.name if shows_tools else f"{calls.name} (described)"
        self.thinking_form = thinking.name
        self.vocabulary = vocabulary or Vocabulary(tokenizer, eos_ids)
        self._special = special = self.vocabulary.special_tokens()
        self._special_but_eos = {id: text for id, text in special.items() if id not in eos_ids}
        self._prompts = PromptEncoder(
            BoundedTokenizer(tokenizer, model.closing_id),
            Renderer(tokenizer, template, thinking, None if shows_tools else calls),
            model.vocab_size,
            context,
        )
        self._grammars = GrammarCompiler(tokenizer, model.vocab_size, eos_ids)
        self._parsers = ParserFactory(tokenizer, special, eos_ids)

    def prepare(self, claim: Claim) -> Prepared:
        request = _without_blank_ending(claim.request)
        tenant = keys.tenant_of(claim.address)
        prompt_ids = claim.prompt_ids or self._prompts.encode(
            request, tenant, claim.largest_context
        )
        format = self._format_of(claim)
        special = self._special if request.ignore_eos else self._special_but_eos
        opening = self._parsers.opening(request, prompt_ids, format)
        constraint, used = self._grammars.compile(request, format, opening)
        parser = self._parsers.make(claim, prompt_ids, used, opening, bool(constraint))
        # A grammar counts the space that SentencePiece would drop from the start of a text.
        goes_on = request.continue_final_message or request.prompt or constraint
        if not constraint and parser:
            constraint = self._grammars.strict_calls(request, format, parser)
        text = TextStream(
            self.vocabulary,
            context=prompt_ids if goes_on else (),
            stops=self._prompts.stops(request),
            parser=parser,
            special={} if format is FIRST_RELEASE else special,
            format_name=format.name,
        )
        return Prepared(prompt_ids, text, constraint)

    def count(self, claim: Claim) -> int:
        """The length of a prompt, whether it fits or not."""
        return self._prompts.count(_without_blank_ending(claim.request), claim.largest_context)

    def _format_of(self, claim: Claim) -> ReplyFormat:
        """A reply is read to its end as it was begun, whatever this worker would choose."""
        if not claim.prompt_ids or claim.reply_format is None:
            return self._format
        return named(claim.reply_format, self._format) if claim.reply_format else FIRST_RELEASE


def _without_blank_ending(request: Request) -> Request:
    """To go on from nothing is to begin a turn, whose header only the template knows."""
    if not (request.continue_final_message and request.messages):
        return request
    *earlier, last = request.messages
    if not earlier or last.content.strip() or last.reasoning_content:
        return request
    return request.model_copy(update={"messages": earlier, "continue_final_message": False})
