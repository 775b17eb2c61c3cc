"""All that a worker does with text for one model: prompts in, constraints and deltas out."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.errors import TokenwireError, invalid
from tokenwire.request import Request
from tokenwire_workers.batch import PlacedImage
from tokenwire_workers.text.constraints.compiler import GrammarCompiler
from tokenwire_workers.text.constraints.constraint import Constraint
from tokenwire_workers.text.format_choice import choose_format, named
from tokenwire_workers.text.forms import FIRST_RELEASE, ReplyFormat
from tokenwire_workers.text.lineage import Lineage, cannot_continue, digest
from tokenwire_workers.text.parsing.declared_parser import declares_thinking
from tokenwire_workers.text.parsing.factory import ParserFactory
from tokenwire_workers.text.parsing.parser import Parser
from tokenwire_workers.text.prompting.encoder import NeedsLargerContext, PromptEncoder
from tokenwire_workers.text.prompting.images import ImageModel
from tokenwire_workers.text.prompting.renderer import Renderer
from tokenwire_workers.text.prompting.template import ChatTemplate
from tokenwire_workers.text.prompting.tokenizing import BoundedTokenizer
from tokenwire_workers.text.stream import TextStream
from tokenwire_workers.text.thought import Thought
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
        images: ImageModel | None = None,
    ) -> None:
        """`vocabulary` is the model's, if that has been built already."""
        tokenizer, eos_ids = model.tokenizer, model.eos_ids
        self._context, self._vocab_size = context, model.vocab_size
        template = ChatTemplate(tokenizer, template_file, images)
        declared = getattr(tokenizer, "response_template", None)
        self._format, shows_tools = choose_format(template, reply_format, declared)
        self._declares_thinking = bool(declared and declares_thinking(declared))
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
        format = self._format_of(claim)
        prompt_ids, record = claim.prompt_ids, {}
        if not prompt_ids:
            prompt_ids, lineage = self._begin(claim, request, format)
            record = {"reply_format": format.name, "lineage": lineage.encode()}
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
            record=record,
            thought=self._thought(claim, format, parser) if parser else None,
        )
        return Prepared(prompt_ids, text, constraint)

    def count(self, claim: Claim) -> int:
        """The length of a prompt, whether it fits or not."""
        prompts = self._prompts.for_claim(claim)
        return prompts.count(_without_blank_ending(claim.request), claim.largest_context)

    def place_images(self, claim: Claim, prompt_ids: list[int]) -> tuple[PlacedImage, ...]:
        request = _without_blank_ending(claim.request)
        return self._prompts.for_claim(claim).place_images(request, prompt_ids)

    def _begin(
        self, claim: Claim, request: Request, format: ReplyFormat
    ) -> tuple[list[int], Lineage]:
        """A new reply's prompt. If it continues another, that must be the other's too."""
        tenant, earlier = keys.tenant_of(claim.address), Lineage.inherited_by(claim)
        vocabulary = digest(self.vocabulary.digest, self._vocab_size)
        prompts = self._prompts.for_claim(claim)
        largest, context = claim.largest_context, self._context
        if earlier:
            if earlier.vocabulary != vocabulary:
                raise cannot_continue("that reply was made with another vocabulary")
            prompts, largest, context = prompts.for_context(earlier.context), 0, earlier.context
            request = request.model_copy(update={"max_tokens": earlier.max_tokens})
        ids = prompts.encode(request, tenant, largest)
        # Two pictures of one size have the same ids.
        prompt = digest(ids, list(request.images))
        if earlier and earlier.prompt != prompt:
            raise cannot_continue("that reply had another prompt; send the same request again")
        if claim.origin:
            self._check_room(claim, len(ids) + len(claim.origin.tokens))
        cut_by = (max(largest, context), request.max_tokens)
        return ids, Lineage(prompt, vocabulary, format.name, request.seed, *cut_by)

    def _check_room(self, claim: Claim, length: int) -> None:
        """`length` is that of a prompt with its inherited tokens."""
        largest = max(claim.largest_context, self._context)
        if length >= largest:
            message = (
                f"continue_from: this model's maximum context length is {largest} tokens, and the "
                f"prompt and that reply have {length}"
            )
            raise TokenwireError("context_length_exceeded", message, param="continue_from")
        if (wanted := min(length + (claim.request.max_tokens or 1), largest)) > self._context:
            raise NeedsLargerContext(wanted)

    def _thought(self, claim: Claim, format: ReplyFormat, parser: Parser) -> Thought | None:
        budget = claim.request.thinking_budget
        if endings := self._parsers.thought_endings(claim.request, format, parser):
            hurried = claim.end_thinking
            return Thought(parser, self.vocabulary, endings, budget, hurried, self._vocab_size)
        if budget is not None and self._declares_thinking:
            reason = "this model's response_template gives no text that ends a thought"
            raise invalid(f"thinking_budget: {reason}", "thinking_budget")
        return None

    def _format_of(self, claim: Claim) -> ReplyFormat:
        """A reply is read to its end as it was begun, whatever this worker would choose."""
        if not claim.prompt_ids and (earlier := Lineage.inherited_by(claim)):
            return named(earlier.format, self._format)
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
