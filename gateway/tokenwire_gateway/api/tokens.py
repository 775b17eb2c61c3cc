"""/v1/tokens: trades an API key for an end user's token."""

import asyncio
import math
import time

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from tokenwire_gateway.access.caller import EndUser
from tokenwire_gateway.access.policy import Claims
from tokenwire_gateway.access.tokens import mint
from tokenwire_gateway.web.bodies import read_body, request_body
from tokenwire_gateway.web.dependencies import ApiKeyCaller

router = APIRouter()


class TokenRequest(Claims, EndUser):
    model_config = ConfigDict(strict=True, extra="forbid")

    expires_in: int = Field(900, ge=1, le=24 * 3600)


class MintedToken(BaseModel):
    token: str
    expires_at: int


@router.post("/v1/tokens", openapi_extra=request_body(TokenRequest))
async def mint_token(http: Request, caller: ApiKeyCaller) -> MintedToken:
    """A short-lived token for one end user, who then sees no generations but their own."""
    body = await read_body(http, TokenRequest)
    for model in body.models or []:
        caller.choose_model(model)
    expires_at = math.ceil(time.time()) + body.expires_in
    # In a thread, since a key that was just added needs its slow hash first.
    token = await asyncio.to_thread(mint, caller.api_key, body.subject, expires_at, body)
    return MintedToken(token=token, expires_at=expires_at)
