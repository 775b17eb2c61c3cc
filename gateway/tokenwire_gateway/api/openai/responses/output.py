"""The items of a Response's `output`, and the events that build each up."""

from collections.abc import Callable
from typing import ClassVar

from tokenwire_gateway.api.answer import Json
from tokenwire_gateway.api.openai.responses.custom_input import CustomInput


class Item:
    """One item that is being written: it is added, gets its text piece by piece, and is done."""

    type: ClassVar[str]
    prefix: ClassVar[str]  # of its id
    text_event: ClassVar[str]  # the stem of its `.delta` and `.done` events
    text_field: ClassVar[str] = "text"

    def __init__(self, response: Json, emit: Callable[..., None], **fields: object) -> None:
        index = len(response["output"])
        id = f"{self.prefix}_{response['id'].removeprefix('resp_')}_{index}"
        self._item: Json = {"id": id, "type": self.type, "status": "in_progress", **fields}
        self._holder = self._item  # of the text
        self._position: Json = {"item_id": id, "output_index": index}
        self._pieces: list[str] = []
        self._emit = emit
        response["output"].append(self._item)
        emit("output_item.added", output_index=index, item=self._item)

    def add(self, text: str, **fields: object) -> None:
        if text:
            self._pieces.append(text)
            self._emit(f"{self.text_event}.delta", **self._position, delta=text, **fields)

    def fill(self) -> Json:
        """Put the text so far into the item. Returns the fields of its `.done` event."""
        fields = {self.text_field: "".join(self._pieces)}
        self._holder |= fields
        return fields

    def end(self, status: str) -> None:
        self._end_text()
        self._item["status"] = status
        self._emit("output_item.done", output_index=self._position["output_index"], item=self._item)

    def _end_text(self) -> None:
        self._emit(f"{self.text_event}.done", **self._position, **self.fill())


class _WithPart(Item):
    """An item whose text stands in a part, which is added and done in its turn."""

    part_list: ClassVar[str] = "content"
    part_event: ClassVar[str] = "content_part"

    def _add_part(self, **part: object) -> None:
        self._holder = part | {"text": ""}
        self._item[self.part_list].append(self._holder)
        self._position[f"{self.part_list}_index"] = 0
        self._emit(f"{self.part_event}.added", **self._position, part=self._holder)

    def _end_text(self) -> None:
        super()._end_text()
        self._emit(f"{self.part_event}.done", **self._position, part=self._holder)


class Message(_WithPart):
    """The answer."""

    type, prefix, text_event = "message", "msg", "output_text"

    def __init__(self, response: Json, emit: Callable[..., None]) -> None:
        super().__init__(response, emit, role="assistant", content=[])
        self._add_part(type="output_text", annotations=[], logprobs=[])

    def add_scored(self, text: str, scores: list[Json]) -> None:
        self._holder["logprobs"] += scores
        self.add(text, logprobs=scores)

    def fill(self) -> Json:
        return super().fill() | {"logprobs": self._holder["logprobs"]}


class Reasoning(_WithPart):
    """The model's thinking."""

    type, prefix, text_event = "reasoning", "rs", "reasoning_text"
    part_type: ClassVar[str] = "reasoning_text"

    def __init__(self, response: Json, emit: Callable[..., None]) -> None:
        super().__init__(response, emit, content=[], summary=[])
        self._add_part(type=self.part_type)


class OpenReasoning(Reasoning):
    """The thinking, with its events named as Open Responses names them."""

    text_event = "reasoning"


class Summary(Reasoning):
    """The thinking as its own summary, which is all that some clients show."""

    text_event, part_type = "reasoning_summary_text", "summary_text"
    part_list, part_event = "summary", "reasoning_summary_part"

    def fill(self) -> Json:
        fields = super().fill()
        self._item["content"] = [{"type": Reasoning.part_type, **fields}]
        return fields


class FunctionCall(Item):
    """A call with JSON as its arguments."""

    type, prefix = "function_call", "fc"
    text_event, text_field = "function_call_arguments", "arguments"

    def fill(self) -> Json:
        return {"name": self._item["name"]} | super().fill()


class CustomCall(Item):
    """A call with one text as its input."""

    type, prefix = "custom_tool_call", "ctc"
    text_event, text_field = "custom_tool_call_input", "input"

    def __init__(self, response: Json, emit: Callable[..., None], **fields: object) -> None:
        super().__init__(response, emit, **fields)
        self._input = CustomInput()

    def add(self, text: str, **fields: object) -> None:
        super().add(self._input.add(text))

    def _end_text(self) -> None:
        super().add(self._input.rest())
        super()._end_text()
