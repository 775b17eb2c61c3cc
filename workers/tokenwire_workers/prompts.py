"""A request's prompt or messages, as token ids."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from tokenwire.errors import SetupError, TokenwireError, invalid
from tokenwire.request import Request

# For a model that has no chat template. docs/protocol.md shows what it makes.
_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
    "{% endfor %}Assistant:"
)
_TRANSCRIPT_STOPS = ["\nUser:", "\nSystem:", "\nAssistant:"]
_MARK = "qzj0"  # a text that no template holds of itself


class Prompts:
    def __init__(
        self, tokenizer: Any, vocab_size: int, context: int, template_file: str | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context = context
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._template = _read_template(template_file) if template_file else None
        self._transcript = not (self._template or tokenizer.chat_template)
        self.has_template = not self._transcript
        if self._transcript:
            self._template = _TRANSCRIPT
        user = {"role": "user", "content": "a"}
        if template_file and not self._shows([user | {"content": _MARK}]):
            raise SetupError(f"--chat-template: {template_file} is no Jinja template of messages")
        self._shows_system = self._shows([{"role": "system", "content": _MARK}, user])
        self._shows_name = self._shows([user | {"name": _MARK}])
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
            text = request.prompt or self._chat_text(request)
            if len(text) > self._context * self._longest_token:
                raise self._too_long(f"{len(text)} characters", field)
            # A template writes its own BOS.
            ids = self._tokenize(text, special_tokens=bool(request.prompt) or self._transcript)
        if not ids:
            raise invalid(f"{field}: holds no tokens", field)
        if len(ids) + (request.max_tokens != 0) > self._context:
            raise self._too_long(f"{len(ids)} tokens", field)
        self._check_ids(ids, field)
        self._check_ids([int(token) for token in request.logit_bias], "logit_bias")
        return ids

    def _tokenize(self, text: str, special_tokens: bool) -> list[int]:
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=special_tokens, verbose=False
        )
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

    def _chat_text(self, request: Request) -> str:
        try:
            return self._render(self._conversation(request))
        except (TemplateError, TypeError, ValueError) as error:
            raise invalid(f"messages: refused by the chat template: {error}", "messages") from None

    def _conversation(self, request: Request) -> list[dict[str, Any]]:
        """The messages, with whatever the template would drop moved into their text."""
        turns: list[dict[str, Any]] = []
        for message in request.messages or []:
            turn = message.model_dump(exclude_none=True)
            if message.role in ("system", "developer"):
                turn["role"] = "system" if self._shows_system else "user"
            if message.name and not self._shows_name:
                turn["content"] = f"{message.name}: {message.content}"
            # Many templates take one system message only, and want the roles to alternate.
            joins = turn["role"] == "system" or (turn["role"] == "user" and not self._shows_system)
            if joins and turns and turns[-1]["role"] == turn["role"]:
                turns[-1]["content"] += "\n\n" + turn["content"]
            else:
                turns.append(turn)
        return turns

    def _render(self, turns: list[dict[str, Any]]) -> str:
        text: str = self._tokenizer.apply_chat_template(
            turns, chat_template=self._template, add_generation_prompt=True, tokenize=False
        )
        return text

    def _shows(self, turns: list[dict[str, Any]]) -> bool:
        try:
            return _MARK in self._render(turns)
        except (TemplateError, TypeError, ValueError):
            return False


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"--chat-template: can't read {path}: {error}") from None
