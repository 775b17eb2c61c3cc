"""POST /v1/messages, and its token count."""

from fastapi import APIRouter
from pydantic import BaseModel

from tokenwire_gateway.api.answer import Answer
from tokenwire_gateway.api.anthropic.events import MessageEvents
from tokenwire_gateway.api.anthropic.request import CountRequest, MessageRequest
from tokenwire_gateway.api.call import CallDep
from tokenwire_gateway.web.bodies import request_body

router = APIRouter(prefix="/v1/messages")


class TokenCount(BaseModel):
    input_tokens: int


@router.post("", openapi_extra=request_body(MessageRequest))
async def create_message(http: CallDep) -> Answer:
    """Answer a conversation, in Anthropic's dialect."""
    call = await http.read(MessageRequest)
    id = http.name("msg_")
    await http.start(id, [call.chat_request()])
    return http.answer(id, MessageEvents(id, call))


@router.post("/count_tokens", openapi_extra=request_body(CountRequest))
async def count_tokens(http: CallDep) -> TokenCount:
    """The size of this conversation's prompt, cached or not."""
    request = (await http.read(CountRequest)).chat_request()
    return TokenCount(input_tokens=await http.generations.count_tokens(http.caller, request))
