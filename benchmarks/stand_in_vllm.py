"""Speaks vLLM's API with no model: at each step, every open call gets one random token.

python -m benchmarks.stand_in_vllm PORT STEP_SECONDS
"""

import asyncio
import json
import random
import sys
import time
from contextlib import suppress
from itertools import accumulate

import uvloop
from aiohttp import web
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tokenwire.settings import DEFAULT_MODEL

CONTEXT = 8192
_FIRST_WORD = 256  # the ids before it are special tokens and single bytes


class Engine:
    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._stepped = asyncio.Event()
        self._tokenizer = Tokenizer.from_file(hf_hub_download(DEFAULT_MODEL, "tokenizer.json"))
        # Zipf's law, so that a cache of tokens does no better than on a real text.
        words = range(_FIRST_WORD, self._tokenizer.get_vocab_size())
        weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
        self._tokens = random.Random(0).choices(words, cum_weights=weights, k=10**6)

    async def step_forever(self) -> None:
        due = time.monotonic()
        while True:
            due = max(due + self._step_seconds, time.monotonic())
            await asyncio.sleep(due - time.monotonic())
            self._stepped.set()
            self._stepped.clear()

    async def health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def models(self, request: web.Request) -> web.Response:
        card = {"id": DEFAULT_MODEL, "owned_by": "vllm", "max_model_len": CONTEXT}
        return web.json_response({"data": [card]})

    async def detokenize(self, request: web.Request) -> web.Response:
        tokens = (await request.json())["tokens"]
        return web.json_response({"prompt": self._tokenizer.decode(tokens, False)})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        call = await request.json()
        count, start = call["max_tokens"], random.randrange(len(self._tokens) - CONTEXT)
        head = {"id": f"cmpl-{start:032x}", "object": "text_completion", "created": 1_800_000_000}
        head["model"] = DEFAULT_MODEL
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})

        async def send(**fields: object) -> None:
            await response.write(f"data: {json.dumps(head | fields)}\n\n".encode())

        with suppress(ConnectionError):
            await response.prepare(request)
            for number, token in enumerate(self._tokens[start : start + count], 1):
                await self._stepped.wait()
                choice = {"index": 0, "text": " word", "logprobs": None, "stop_reason": None}
                choice["finish_reason"] = "length" if number == count else None
                choice["prompt_token_ids"] = call["prompt"] if number == 1 else None
                await send(choices=[choice | {"token_ids": [token]}], usage=None)
            await send(choices=[], usage={"completion_tokens": count})
            await response.write(b"data: [DONE]\n\n")
        return response


async def serve(port: int, step_seconds: float) -> None:
    engine, app = Engine(step_seconds), web.Application()
    app.add_routes([web.get("/health", engine.health), web.get("/v1/models", engine.models)])
    app.add_routes([web.post("/detokenize", engine.detokenize)])
    app.add_routes([web.post("/v1/completions", engine.complete)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
    await engine.step_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), float(sys.argv[2])))
