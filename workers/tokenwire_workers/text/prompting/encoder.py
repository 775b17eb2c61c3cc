"""A request's prompt or messages, as token ids."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from math import inf

from tokenwire.bus.messages import Claim
from tokenwire.errors import TokenwireError, invalid
from tokenwire.request import Message
from tokenwire_workers.batch import PlacedImage
from tokenwire_workers.text.prompting import truncation
from tokenwire_workers.text.prompting.cache import PromptCache
from tokenwire_workers.text.prompting.images import PromptImages
from tokenwire_workers.text.prompting.renderer import Renderer
from tokenwire_workers.text.prompting.tokenizing import BoundedTokenizer

_SAMPLE = 2000  # characters, from which to judge how many make a token


class NeedsLargerContext(Exception):
    """A reply that has not begun is to be left to a worker with at least this context."""

    def __init__(self, context: int) -> None:
        self.context = context


@dataclass
class PromptEncoder:
    """Tokenizes one claim's prompt as any worker would, for a pool whose largest is `context`."""

    tokenizer: BoundedTokenizer
    renderer: Renderer
    recent: PromptCache
    vocab_size: int
    claim: Claim
    context: int

    def __post_init__(self) -> None:
        self._request = self.claim.request
        self._messages = self._request.messages or []
        self._special_tokens = not self._messages or self.renderer.is_transcript  # else it has BOS
        self._images: PromptImages | None = None
        if self._request.images:
            if not self.renderer.images:
                raise invalid("messages: this model does not support image input.", "messages")
            self._images = PromptImages(self.renderer.images, self.claim, self.tokenizer)

    def encode(self, own_context: int) -> list[int]:
        """Refuses a prompt that doesn't fit, or leaves it to a worker with a larger context."""
        try:
            ids = self.recent.get(self.claim, self.context, self._encode)
        except TokenwireError as error:
            if self.context > own_context and error.code == "context_length_exceeded":
                raise NeedsLargerContext(self.context) from None
            raise
        room = self._request.max_tokens
        if room is None or len(ids) + room > self.context:
            room = self._reply_room(own_context) if self._request.truncation == "auto" else 1
        if (wanted := min(len(ids) + room, self.context)) > own_context:
            raise NeedsLargerContext(wanted)
        return ids

    def count(self) -> int:
        """The length of the prompt, whether it fits or not."""
        kept, ids = self._truncated()
        if ids is None:
            ids = self.tokenizer.encode_in_windows(self._text(kept), self._special_tokens)
            ids = self._with_images(ids, kept, inf)
        return len(ids or ())

    def place_images(self, ids: list[int]) -> tuple[PlacedImage, ...]:
        """Where they lie in a prompt, which another worker may have made and truncated."""
        if not (images := self._images):
            return ()

        def kept(cut: int) -> list[str]:
            return self.renderer.image_order(truncation.kept(self._messages, cut))

        may_cut = self._request.truncation == "auto"
        cuts = [0, *(truncation.cuts(self._messages, 0) if may_cut else ())]
        index = bisect_left(cuts, True, key=lambda cut: images.held_by(ids, kept(cut)))
        return images.place(ids, kept(cuts[index]) if index < len(cuts) else [])

    def _encode(self) -> list[int]:
        request, field = self._request, "messages" if self._messages else "prompt"
        ids = request.prompt if isinstance(request.prompt, list) else self._truncated()[1]
        if ids == []:
            raise invalid(f"{field}: holds no tokens", field)
        if ids is None or len(ids) > self.context - (request.max_tokens != 0):
            size = len(ids) if ids else f"over {self.context}"
            # OpenAI's words, by which clients such as LiteLLM know this error.
            reason = (
                f"This model's maximum context length is {self.context} tokens, and the prompt "
                f"has {size}, which leaves no room for a reply"
            )
            raise TokenwireError("context_length_exceeded", f"{field}: {reason}", param=field)
        self._check_ids(ids, field)
        self._check_ids([int(token) for token in request.logit_bias], "logit_bias")
        return ids

    def _truncated(self) -> tuple[list[Message], list[int] | None]:
        """The messages that are kept, and their ids unless those are sure to be too many."""
        messages, cut = self._messages, 0
        ids_from = cache(lambda cut: self._tokenize(truncation.kept(messages, cut)))

        def fits(cut: int) -> bool:
            ids = ids_from(cut)
            return ids is not None and len(ids) <= self.context - self._reply_room(self.context)

        if self._request.truncation == "auto" and messages and not fits(0):
            cuts = truncation.cuts(messages, self._step()) or [0]
            cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)]
        return truncation.kept(messages, cut), ids_from(cut)

    def _tokenize(self, kept: list[Message]) -> list[int] | None:
        # Rendering copies a text several times. A template may shorten only the assistant's.
        texts = [message.content for message in kept if message.role != "assistant"]
        if sum(map(len, texts)) > 8 * self.context and self.tokenizer.exceeds(texts, self.context):
            return None
        ids = self.tokenizer.encode(self._text(kept), self._special_tokens, self.context)
        return ids and self._with_images(ids, kept, self.context)

    def _text(self, kept: list[Message]) -> str:
        prompt = self._request.prompt
        return prompt if isinstance(prompt, str) else self.renderer.render(self._request, kept)

    def _with_images(self, ids: list[int], kept: list[Message], most: float) -> list[int] | None:
        if not self._images:
            return ids
        return self._images.expand(ids, self.renderer.image_order(kept), most)

    def _reply_room(self, context: int) -> int:
        return min(self._request.max_tokens or context // 8, context // 2)

    def _step(self) -> int:
        """A quarter of the context in characters, judged by the oldest text, which stays as is."""
        texts = (message.content[:_SAMPLE] for message in self._messages)
        sample = "".join(texts)[: min(_SAMPLE, self.context // 2)]
        ids = self.tokenizer.encode(sample, special_tokens=False, most=self.context)
        return self.context // 4 * max(1, len(sample)) // len(ids or [0])

    def _check_ids(self, ids: list[int], field: str) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                limit = self.vocab_size - 1
                raise invalid(f"{field}: token ids go from 0 to {limit}, got {token}", field)
