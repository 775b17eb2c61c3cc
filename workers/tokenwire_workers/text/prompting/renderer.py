"""A request's messages, tools and options, as the text of a prompt."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokenwire.errors import TokenwireError, invalid
from tokenwire.request import FunctionCall, Message, Request
from tokenwire.validation import parse_object, validate
from tokenwire_workers.text.forms import CallForm, ThinkingForm
from tokenwire_workers.text.prompting.control_tokens import Escaper
from tokenwire_workers.text.prompting.fitting import ConversationFitter
from tokenwire_workers.text.prompting.images import IMAGE_MARK, marked
from tokenwire_workers.text.prompting.template import REFUSALS, ChatTemplate, said
from tokenwire_workers.text.prompting.tool_schemas import with_nothing_dropped, with_schemas_as_text
from tokenwire_workers.text.schemas import Json

# Would be taken as arguments of `apply_chat_template`, and not as variables of the template.
_RESERVED = {"conversation", "messages", "tools", "documents", "chat_template", "tokenize"}
_RESERVED |= {"add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"}
_RESERVED |= {"self", "sanitize_control_tokens"}
_EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Renderer:
    """Writes conversations for one model, in which only the template's control tokens count."""

    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate,
        thinking: ThinkingForm,
        written_calls: CallForm | None,
    ) -> None:
        self.is_transcript = template.is_transcript
        self.images = template.images
        self._template = template
        self._thinking = thinking
        self._fitter = ConversationFitter(template, written_calls)
        self._efforts = [
            effort
            for effort in thinking.efforts or _EFFORTS
            if template.shows([said("user")], reasoning_effort=effort)
        ]
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        special |= {self.images.token} if self.images else set()
        written = template.source + (written_calls.write([("", {})]) if written_calls else "")
        control = special | {t.content for t in added if t.content.strip() and t.content in written}
        self._escaper = Escaper(control)
        # A template looks for these in an answer's text, whether or not they are tokens.
        tags = {tag for tag in (thinking.opener, thinking.closer) if tag in template.source}
        self._by_role = {
            "system": Escaper(special),  # an application may teach its model the markers
            "assistant": Escaper(control | tags),
        }

    def render(self, request: Request, messages: list[Message]) -> str:
        offered = request.tools if request.tool_choice != "none" else []
        tools = [t.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for t in offered]
        begun = messages[-1] if request.continue_final_message else None
        if begun and begun.reasoning_content and not begun.content.strip() and messages[1:]:
            return self._within_thought(request, messages[:-1], begun.reasoning_content)
        fitted, tools = self._fitter.fit(
            [self._fields(each, each is begun) for each in messages], self._escaper.escape(tools)
        )
        options = self._options(request)
        whole = with_nothing_dropped(tools, self._template)
        try:
            return self._template.render(fitted, whole, **options)
        except REFUSALS as error:
            reason = str(error).partition("\n")[0][:300]  # the rest may quote the conversation
        plainer = tools and self._template.try_render(
            fitted, with_schemas_as_text(tools), **options
        )
        if not plainer:
            raise invalid(f"messages: refused by the chat template: {reason}", "messages")
        return plainer

    def image_order(self, messages: list[Message]) -> list[str]:
        """The digests of the images, as `render` orders them: it may sort a turn's results."""
        fitted, _ = self._fitter.fit([self._fields(each, False) for each in messages], [])
        return [digest for each in fitted for digest in IMAGE_MARK.findall(each["content"])]

    def _within_thought(self, request: Request, earlier: list[Message], thought: str) -> str:
        """A template would close the thought, or drop it. So it follows a turn that is begun."""
        text = self.render(request.model_copy(update={"continue_final_message": False}), earlier)
        if not text.rstrip().endswith(opener := self._thinking.opener):
            text += opener + "\n" * (f"{opener}\\n" in self._template.source)
        return text + str(self._by_role["assistant"].escape(thought))

    def _fields(self, message: Message, goes_on: bool) -> Json:
        fields = message.model_dump(exclude_none=True, exclude={"parts"})
        if message.role == "developer":
            fields["role"] = "system"
        # Some templates ask only whether the field is there.
        if not message.tool_calls or message.role != "assistant":
            fields.pop("tool_calls", None)
        for call in fields.get("tool_calls", ()):
            function = call["function"]
            # Templates want an object, where OpenAI has a string. One that holds none stays.
            if isinstance(function["arguments"], str):
                with suppress(TokenwireError):
                    parsed = {"arguments": parse_object(function["arguments"] or "{}")}
                    function["arguments"] = validate(FunctionCall, function | parsed).arguments
        content = self._content(fields["role"], marked(message.parts), goes_on)
        escaped: Json = self._escaper.escape(fields)
        return escaped | {"content": content}

    def _content(self, role: str, text: str, goes_on: bool) -> str:
        """An assistant's turn may come back, or be begun, with its thinking written out first."""
        escape: Callable[[str], str] = self._by_role.get(role, self._escaper).escape
        if role != "assistant" or self._thinking.turn:
            return escape(text)
        before, opener, rest = text.partition(self._thinking.opener)
        thought, closer, answer = rest.partition(self._thinking.closer)
        if before.strip() or not (closer or goes_on):
            return escape(text)
        return before + opener + escape(thought) + closer + escape(answer)

    def _options(self, request: Request) -> Json:
        variables = request.chat_template_kwargs
        if reserved := _RESERVED.intersection(variables):
            field = "chat_template_kwargs"
            raise invalid(f"{field}: can't set {', '.join(sorted(reserved))}", field)
        options: Json = self._effort(request.reasoning_effort) | self._escaper.escape(variables)
        return options | {"continue_final_message": request.continue_final_message}

    def _effort(self, asked: str | None) -> Json:
        """The nearest that the template takes, and the switch that other templates have."""
        if asked is None or asked not in _EFFORTS:
            return {}
        thinks, level = asked != "none", _EFFORTS.index(asked)
        taken = [effort for effort in reversed(self._efforts) if effort != "none" or not thinks]
        nearest = sorted(taken, key=lambda effort: abs(_EFFORTS.index(effort) - level))
        return {"enable_thinking": thinks} | ({"reasoning_effort": nearest[0]} if nearest else {})
