"""Each dialect's body as the request that it amounts to, with no process."""

from tokenwire.request import Request
from tokenwire.validation import validate
from tokenwire_gateway.api.anthropic.request import MessageRequest
from tokenwire_gateway.api.openai.chat import ChatRequest
from tokenwire_gateway.api.openai.responses.items import as_messages
from tokenwire_gateway.api.openai.responses.request import ResponseRequest
from tokenwire_gateway.api.ui_chat.routes import UiChatTurn

TOOL_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": "é"}}
FUNCTION_CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}


def text(value, kind="text"):
    return {"type": kind, "text": value}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id, arguments="{}", name="f"):
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def result(id, content):
    return said("tool", content, tool_call_id=id)


def chat(body):
    return validate(ChatRequest, body).chat_request()


def anthropic(body):
    return validate(MessageRequest, {"max_tokens": 5} | body).chat_request()


def responses(body):
    asked = validate(ResponseRequest, body)
    return asked.chat_request(as_messages(asked.input, (), asked.continue_final_message))


def use_chat(body):
    turn = validate(UiChatTurn, body | {"id": "chat"})
    return validate(Request, turn.model_extra | {"messages": turn.chat_messages()})


def tool_part(id, **fields):
    return {"type": "tool-f", "toolCallId": id, "input": {}, **fields}
