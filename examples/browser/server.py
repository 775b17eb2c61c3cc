"""A product's back end: it keeps the key, and gives its page a short-lived token."""

import os
from pathlib import Path
from typing import Annotated

import aiohttp
import uvicorn
from fastapi import FastAPI, Header
from fastapi.responses import HTMLResponse, JSONResponse

URL = os.environ.get("TOKENWIRE_URL", "http://127.0.0.1:8000").rstrip("/")
KEY = os.environ.get("TOKENWIRE_API_KEY")
if not KEY:
    raise SystemExit("Set TOKENWIRE_API_KEY to one of the gateway's keys: minting takes one.")
PAGE = Path(__file__).with_name("index.html").read_text().replace("GATEWAY_URL", URL)

app = FastAPI()


@app.get("/")
def page() -> HTMLResponse:
    return HTMLResponse(PAGE)


@app.post("/token")
async def mint_token(origin: Annotated[str, Header()] = "") -> JSONResponse:
    try:
        async with aiohttp.request(
            "POST",
            f"{URL}/v1/tokens",
            # With the page's origin, a gateway that won't let the page in says why.
            headers={"Authorization": f"Bearer {KEY}", "Origin": origin},
            # Your own login decides the subject. One subject can't see another's generations.
            json={"subject": "ann", "expires_in": 600, "max_tokens": 200},
            timeout=aiohttp.ClientTimeout(5),
        ) as answer:
            return JSONResponse(await answer.json(), answer.status)
    except (aiohttp.ClientError, TimeoutError):
        return JSONResponse({"error": {"message": f"no gateway answers at {URL}"}}, 502)


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ.get("PORT", 3000)))
