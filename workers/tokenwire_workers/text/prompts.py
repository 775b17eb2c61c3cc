"""A request's prompt or messages, as token ids."""

from typing import Any

from tokenwire.errors import TokenwireError, invalid
from tokenwire.request import Request
from tokenwire_workers.text.chat_template import ChatTemplate

_TRANSCRIPT_STOPS = ["\nUser:", "\nSystem:", "\nAssistant:"]


class PromptEncoder:
    """Tokenizes requests for one model, and refuses those that don't fit it."""

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        context: int,
        template_file: str | None = None,
        closing_id: int | None = None,
    ) -> None:
        self._closing_id = closing_id
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context = context
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._template = ChatTemplate(tokenizer, template_file)
        self._transcript = self._template.is_transcript
        self.has_template = not self._transcript
        # The first call resets the tokenizer's truncation, which is not safe across threads.
        self._tokenize("a", special_tokens=False)

    def stops(self, request: Request) -> list[str]:
        """A base model would go on to write both sides of a transcript."""
        return request.stop + (_TRANSCRIPT_STOPS if self._transcript and request.messages else [])

    def encode(self, request: Request) -> list[int]:
        field = "messages" if request.messages else "prompt"
        if isinstance(request.prompt, list):
            ids = request.prompt
        else:
            text = request.prompt or self._template.render(request)
            if not request.count_only and len(text) > self._context * self._longest_token:
                raise self._too_long(f"{len(text)} characters", field)
            # A template writes its own BOS.
            ids = self._tokenize(text, special_tokens=bool(request.prompt) or self._transcript)
        if not ids:
            raise invalid(f"{field}: holds no tokens", field)
        if not request.count_only and len(ids) + (request.max_tokens != 0) > self._context:
            raise self._too_long(f"{len(ids)} tokens", field)
        self._check_ids(ids, field)
        self._check_ids([int(token) for token in request.logit_bias], "logit_bias")
        return ids

    def _tokenize(self, text: str, special_tokens: bool) -> list[int]:
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=special_tokens, verbose=False
        )
        if special_tokens and ids[-1:] == [self._closing_id]:  # it belongs after the reply
            ids.pop()
        bos = self._tokenizer.bos_token_id
        doubled = (
            special_tokens
            and ids[:2] == [bos, bos]
            and ids.count(bos) > text.count(self._tokenizer.bos_token)
        )
        return ids[1:] if doubled else ids

    def _too_long(self, size: str, field: str) -> TokenwireError:
        message = f"{field}: {size} leave no room in the model's context of {self._context} tokens"
        return TokenwireError("context_length_exceeded", message, param=field)

    def _check_ids(self, ids: list[int], field: str) -> None:
        for token in ids:
            if not 0 <= token < self._vocab_size:
                limit = self._vocab_size - 1
                raise invalid(f"{field}: token ids go from 0 to {limit}, got {token}", field)
