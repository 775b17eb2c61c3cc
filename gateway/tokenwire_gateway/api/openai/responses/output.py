"""The items of a Response's `output`, and the events that build each up."""

from collections.abc import Callable
from typing import NamedTuple

from tokenwire_gateway.api.answer import Json


class Kind(NamedTuple):
    """The names that one kind of item and its events go by."""

    type: str
    prefix: str  # of its id
    text_event: str  # the stem of its `.delta` and `.done` events
    whole: tuple[str, ...]  # the fields of that `.done` event, of which the first has the text
    part_type: str | None = None  # if its text stands in a part, which is added and done too
    part_list: str = "content"
    part_event: str = "content_part"


MESSAGE = Kind("message", "msg", "output_text", ("text", "logprobs"), "output_text")
FUNCTION_CALL = Kind("function_call", "fc", "function_call_arguments", ("arguments", "name"))
CUSTOM_CALL = Kind("custom_tool_call", "ctc", "custom_tool_call_input", ("input",))
REASONING = Kind("reasoning", "rs", "reasoning_text", ("text",), "reasoning_text")
OPEN_REASONING = REASONING._replace(text_event="reasoning")  # as Open Responses names it
# The thinking as its own summary, which is all that some clients show.
SUMMARY = REASONING._replace(
    text_event="reasoning_summary_text",
    part_type="summary_text",
    part_list="summary",
    part_event="reasoning_summary_part",
)


class Item:
    """One item that is being written: it is added, gets its text piece by piece, and is done."""

    def __init__(self, kind: Kind, fields: Json, response: Json, emit: Callable[..., None]) -> None:
        index = len(response["output"])
        id = f"{kind.prefix}_{response['id'].removeprefix('resp_')}_{index}"
        self.kind, self._emit = kind, emit
        self._item: Json = {"id": id, "type": kind.type, "status": "in_progress", **fields}
        self._holder = self._item  # of the text
        self._position: Json = {"item_id": id, "output_index": index}
        self._pieces: list[str] = []
        response["output"].append(self._item)
        emit("output_item.added", output_index=index, item=self._item)
        if kind.part_type:
            lists: Json = {"annotations": [], "logprobs": []} if kind is MESSAGE else {}
            self._holder = {"type": kind.part_type, **lists, "text": ""}
            self._item[kind.part_list].append(self._holder)
            self._position[f"{kind.part_list}_index"] = 0
            emit(f"{kind.part_event}.added", **self._position, part=self._holder)

    def add(self, text: str, **scores: list[Json]) -> None:
        """A message's text comes with its `logprobs`."""
        if scores:
            self._holder["logprobs"] += scores["logprobs"]
        if text:
            self._pieces.append(text)
            self._emit(f"{self.kind.text_event}.delta", **self._position, delta=text, **scores)

    def fill(self) -> None:
        """Put the text so far into the item."""
        text = self._holder[self.kind.whole[0]] = "".join(self._pieces)
        if self.kind is SUMMARY:
            self._item["content"] = [{"type": REASONING.part_type, "text": text}]

    def end(self, status: str) -> None:
        self.fill()
        kind, holder = self.kind, self._holder
        whole = {name: holder[name] for name in kind.whole}
        self._emit(f"{kind.text_event}.done", **self._position, **whole)
        if kind.part_type:
            self._emit(f"{kind.part_event}.done", **self._position, part=holder)
        self._item["status"] = status
        self._emit("output_item.done", output_index=self._position["output_index"], item=self._item)
