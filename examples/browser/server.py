"""A product's back end: it keeps the key, and gives its page a short-lived token."""

import os
from pathlib import Path

import httpx
import uvicorn
from fastapi import FastAPI
from fastapi.responses import HTMLResponse

URL = os.environ.get("TOKENWIRE_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("TOKENWIRE_API_KEY")
if not KEY:
    raise SystemExit("Set TOKENWIRE_API_KEY to one of the gateway's keys: minting takes one.")
PAGE = Path(__file__).with_name("index.html").read_text().replace("GATEWAY_URL", URL)

app = FastAPI()


@app.get("/")
def page() -> HTMLResponse:
    return HTMLResponse(PAGE)


@app.post("/token")
def mint_token() -> dict[str, str]:
    # Your own login decides the subject. One subject can't see another's generations.
    response = httpx.post(
        f"{URL}/v1/tokens",
        headers={"Authorization": f"Bearer {KEY}"},
        json={"subject": "ann", "expires_in": 600},
    )
    return {"token": response.raise_for_status().json()["token"]}


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ.get("PORT", 3000)))
