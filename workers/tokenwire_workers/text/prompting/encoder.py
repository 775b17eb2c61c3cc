"""A request's prompt or messages, as token ids."""

from bisect import bisect_left
from copy import copy
from functools import cache
from math import inf

from tokenwire.bus.messages import Claim
from tokenwire.errors import TokenwireError, invalid
from tokenwire.request import Message, Request
from tokenwire_workers.batch import PlacedImage
from tokenwire_workers.text.prompting import truncation
from tokenwire_workers.text.prompting.cache import PromptCache
from tokenwire_workers.text.prompting.images import PromptImages
from tokenwire_workers.text.prompting.renderer import Renderer
from tokenwire_workers.text.prompting.tokenizing import BoundedTokenizer

_TRANSCRIPT_STOPS = ["\nUser:", "\nSystem:", "\nAssistant:"]
_SAMPLE = 2000  # characters, from which to judge how many make a token


class NeedsLargerContext(Exception):
    """A reply that has not begun is to be left to a worker with at least this context."""

    def __init__(self, context: int) -> None:
        self.context = context


class PromptEncoder:
    """Tokenizes requests for one model, and refuses those that don't fit a context."""

    def __init__(
        self, tokenizer: BoundedTokenizer, renderer: Renderer, vocab_size: int, context: int
    ) -> None:
        self._tokenizer = tokenizer
        self._renderer = renderer
        self._vocab_size = vocab_size
        self._context = context
        self._recent = PromptCache()
        self._images: PromptImages | None = None

    def encode(self, request: Request, tenant: str, largest_context: int) -> list[int]:
        """The same ids on every worker: those that the one with the largest context would make."""
        encoder = self.for_context(largest := max(largest_context, self._context))
        may_leave = largest > self._context
        try:
            ids = self._recent.get(tenant, largest, request, lambda: encoder._encode(request))
        except TokenwireError as error:
            if may_leave and error.code == "context_length_exceeded":
                raise NeedsLargerContext(largest) from None
            raise
        room = request.max_tokens
        if room is None or len(ids) + room > largest:
            room = self._reply_room(request) if request.truncation == "auto" else 1
        if may_leave and len(ids) + room > self._context:
            raise NeedsLargerContext(min(len(ids) + room, largest))
        return ids

    def count(self, request: Request, largest_context: int) -> int:
        encoder = self.for_context(max(largest_context, self._context))
        return len(encoder._tokenize(request, past_context=True) or ())

    def for_context(self, context: int) -> "PromptEncoder":
        encoder = copy(self)
        encoder._context = context
        return encoder

    def for_claim(self, claim: Claim) -> "PromptEncoder":
        """One that can read the claim's images."""
        if not claim.request.images:
            return self
        if not (model := self._renderer.images):
            raise invalid("messages: this model does not support image input.", "messages")
        encoder, tokenize = copy(self), self._tokenizer.encode_in_windows
        encoder._images = PromptImages(model, claim, lambda text: tokenize(text, False))
        return encoder

    def place_images(self, request: Request, ids: list[int]) -> tuple[PlacedImage, ...]:
        """Where they lie in a prompt, which another worker may have made and truncated."""
        if not (images := self._images):
            return ()
        messages = request.messages or []

        def kept(cut: int) -> list[str]:
            return self._renderer.image_order(truncation.kept(messages, cut))

        cuts = [0, *(truncation.cuts(messages, 0) if request.truncation == "auto" else ())]
        index = bisect_left(cuts, True, key=lambda cut: images.held_by(ids, kept(cut)))
        return images.place(ids, kept(cuts[index]) if index < len(cuts) else [])

    def stops(self, request: Request) -> list[str]:
        """A base model would go on to write both sides of a transcript."""
        is_transcript = self._renderer.is_transcript and request.messages
        return request.stop + (_TRANSCRIPT_STOPS if is_transcript else [])

    def _encode(self, request: Request) -> list[int]:
        field = "messages" if request.messages else "prompt"
        ids = request.prompt if isinstance(request.prompt, list) else self._tokenize(request)
        if ids == []:
            raise invalid(f"{field}: holds no tokens", field)
        if ids is None or len(ids) > self._context - (request.max_tokens != 0):
            size = len(ids) if ids else f"over {self._context}"
            # OpenAI's words, by which clients such as LiteLLM know this error.
            reason = (
                f"This model's maximum context length is {self._context} tokens, and the prompt "
                f"has {size}, which leaves no room for a reply"
            )
            raise TokenwireError("context_length_exceeded", f"{field}: {reason}", param=field)
        self._check_ids(ids, field)
        self._check_ids([int(token) for token in request.logit_bias], "logit_bias")
        return ids

    def _tokenize(self, request: Request, past_context: bool = False) -> list[int] | None:
        special_tokens = not request.messages or self._renderer.is_transcript  # else it has a BOS
        messages = request.messages or []

        @cache
        def attempt(cut: int) -> list[int] | None:
            if self._is_hopeless(truncation.kept(messages, cut)):
                return None
            ids = self._tokenizer.encode(text_from(cut), special_tokens, self._context)
            return ids and with_images(ids, cut, self._context)

        def with_images(ids: list[int], cut: int, most: float) -> list[int] | None:
            if not self._images:
                return ids
            digests = self._renderer.image_order(truncation.kept(messages, cut))
            return self._images.expand(ids, digests, most)

        def text_from(cut: int) -> str:
            if isinstance(request.prompt, str):
                return request.prompt
            return self._renderer.render(request, truncation.kept(messages, cut))

        def fits(cut: int) -> bool:
            ids = attempt(cut)
            return ids is not None and len(ids) <= self._context - self._reply_room(request)

        cut = 0
        if request.truncation == "auto" and messages and not fits(0):
            cuts = truncation.cuts(messages, self._step(messages)) or [0]
            cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)]
        if past_context and attempt(cut) is None:
            ids = self._tokenizer.encode_in_windows(text_from(cut), special_tokens)
            return with_images(ids, cut, inf)
        return attempt(cut)

    def _is_hopeless(self, messages: list[Message]) -> bool:
        """Rendering copies a text several times. A template may shorten only the assistant's."""
        texts = [message.content for message in messages if message.role != "assistant"]
        is_huge = sum(map(len, texts)) > 8 * self._context
        return is_huge and self._tokenizer.exceeds(texts, self._context)

    def _reply_room(self, request: Request) -> int:
        return min(request.max_tokens or self._context // 8, self._context // 2)

    def _step(self, messages: list[Message]) -> int:
        """A quarter of the context in characters, judged by the oldest text, which stays as is."""
        texts = (message.content[:_SAMPLE] for message in messages)
        sample = "".join(texts)[: min(_SAMPLE, self._context // 2)]
        ids = self._tokenizer.encode(sample, special_tokens=False, most=self._context)
        return self._context // 4 * max(1, len(sample)) // len(ids or [0])

    def _check_ids(self, ids: list[int], field: str) -> None:
        for token in ids:
            if not 0 <= token < self._vocab_size:
                limit = self._vocab_size - 1
                raise invalid(f"{field}: token ids go from 0 to {limit}, got {token}", field)
