"""All that a worker does with text for one model: prompts in, constraints and deltas out."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from tokenwire.bus.messages import Claim
from tokenwire.errors import TokenwireError
from tokenwire_workers.batch import PlacedImage
from tokenwire_workers.text.constraints.compiler import GrammarCompiler
from tokenwire_workers.text.constraints.constraint import Constraint
from tokenwire_workers.text.format_choice import choose_format, named
from tokenwire_workers.text.forms import FIRST_RELEASE, ReplyFormat
from tokenwire_workers.text.lineage import Lineage, cannot_continue, digest
from tokenwire_workers.text.parsing.factory import ParserFactory
from tokenwire_workers.text.prompting.cache import PromptCache
from tokenwire_workers.text.prompting.encoder import NeedsLargerContext, PromptEncoder
from tokenwire_workers.text.prompting.images import ImageModel
from tokenwire_workers.text.prompting.renderer import Renderer
from tokenwire_workers.text.prompting.template import TRANSCRIPT_STOPS, ChatTemplate
from tokenwire_workers.text.prompting.tokenizing import BoundedTokenizer
from tokenwire_workers.text.stream import TextStream
from tokenwire_workers.text.thought import Thought
from tokenwire_workers.text.vocabulary import Vocabulary


class TextModel(Protocol):
    """What the pipeline must know of a model."""

    tokenizer: Any
    vocab_size: int
    eos_ids: frozenset[int]
    closing_id: int | None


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
        calls, thinking = self._format.calls, self._format.thinking
        self.has_chat_template = not template.is_transcript
        self.tool_form = calls.name if shows_tools else f"{calls.name} (described)"
        self.thinking_form = thinking.name
        self.vocabulary = vocabulary or Vocabulary(tokenizer, eos_ids)
        self._encoder = partial(
            PromptEncoder,
            BoundedTokenizer(tokenizer, model.closing_id),
            Renderer(tokenizer, template, thinking, None if shows_tools else calls),
            PromptCache(),
            model.vocab_size,
        )
        self._grammars = GrammarCompiler(tokenizer, model.vocab_size, eos_ids)
        self._parsers = ParserFactory(tokenizer, self.vocabulary)

    def prepare(self, claim: Claim) -> Prepared:
        claim = _without_blank_ending(claim)
        request, format = claim.request, self._format_of(claim)
        prompt_ids, record = claim.prompt_ids, {}
        if not prompt_ids:
            prompt_ids, lineage = self._begin(claim, format)
            record = {"reply_format": format.name, "lineage": lineage.encode()}
        opening = self._parsers.opening(request, prompt_ids, format)
        constraint, used = self._grammars.compile(request, format, opening)
        parser = self._parsers.make(claim, prompt_ids, used, opening, bool(constraint))
        # A grammar counts the space that SentencePiece would drop from the start of a text.
        goes_on = request.continue_final_message or request.prompt or constraint
        if not constraint and parser:
            constraint = self._grammars.strict_calls(request, format, parser)
        thought = None
        if parser and (endings := self._parsers.thought_endings(request, format, parser)):
            thought = Thought(parser, self.vocabulary, endings, claim, self._vocab_size)
        special = self.vocabulary.special | (self.vocabulary.ends if request.ignore_eos else {})
        is_transcript = request.messages and not self.has_chat_template
        text = TextStream(
            self.vocabulary,
            context=prompt_ids if goes_on else (),
            stops=request.stop + (TRANSCRIPT_STOPS if is_transcript else []),
            parser=parser,
            special={} if format is FIRST_RELEASE else special,
            record=record,
            thought=thought,
        )
        return Prepared(prompt_ids, text, constraint)

    def count(self, claim: Claim) -> int:
        return self._encoder(_without_blank_ending(claim), self._largest(claim)).count()

    def place_images(self, claim: Claim, prompt_ids: list[int]) -> tuple[PlacedImage, ...]:
        return self._encoder(_without_blank_ending(claim), self._context).place_images(prompt_ids)

    def _largest(self, claim: Claim) -> int:
        return max(claim.largest_context, self._context)

    def _begin(self, claim: Claim, format: ReplyFormat) -> tuple[list[int], Lineage]:
        """A new reply's prompt. If it continues another, that must be the other's too."""
        request, context, own_context = claim.request, self._largest(claim), self._context
        vocabulary = digest(self.vocabulary.digest, self._vocab_size)
        if earlier := Lineage.inherited_by(claim):
            if earlier.vocabulary != vocabulary:
                raise cannot_continue("that reply was made with another vocabulary")
            context = own_context = earlier.context
            request = request.model_copy(update={"max_tokens": earlier.max_tokens})
        ids = self._encoder(replace(claim, request=request), context).encode(own_context)
        # Two pictures of one size have the same ids.
        prompt = digest(ids, list(request.images))
        if earlier and earlier.prompt != prompt:
            raise cannot_continue("that reply had another prompt; send the same request again")
        if claim.origin:
            self._check_room(claim, len(ids) + len(claim.origin.tokens))
        cut_by = (context, request.max_tokens)
        return ids, Lineage(prompt, vocabulary, format.name, request.seed, *cut_by)

    def _check_room(self, claim: Claim, length: int) -> None:
        """`length` is that of a prompt with its inherited tokens."""
        if length >= (largest := self._largest(claim)):
            message = (
                f"continue_from: this model's maximum context length is {largest} tokens, and the "
                f"prompt and that reply have {length}"
            )
            raise TokenwireError("context_length_exceeded", message, param="continue_from")
        if (wanted := min(length + (claim.request.max_tokens or 1), largest)) > self._context:
            raise NeedsLargerContext(wanted)

    def _format_of(self, claim: Claim) -> ReplyFormat:
        """A reply is read to its end as it was begun, whatever this worker would choose."""
        if not claim.prompt_ids and (earlier := Lineage.inherited_by(claim)):
            return named(earlier.format, self._format)
        if not claim.prompt_ids or claim.reply_format is None:
            return self._format
        return named(claim.reply_format, self._format) if claim.reply_format else FIRST_RELEASE


def _without_blank_ending(claim: Claim) -> Claim:
    """To go on from nothing is to begin a turn, whose header only the template knows."""
    if not (claim.request.continue_final_message and claim.request.messages):
        return claim
    *earlier, last = claim.request.messages
    if not earlier or last.content.strip() or last.reasoning_content:
        return claim
    new_turn = {"messages": earlier, "continue_final_message": False}
    return replace(claim, request=claim.request.model_copy(update=new_turn))
