"""SmolVLM's replies about images, against transformers': python -m benchmarks.images

It encodes about 27 tiles, at seconds of a core each.
"""

import base64
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import anthropic
import openai
import psutil
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.cluster import Cluster, wait_for
from tests.support.vision import saved, stock_reply

MODEL, TOKENS, THREADS, TILES = "HuggingFaceTB/SmolVLM-256M-Instruct", 10, 2, 5
Turn = tuple[Any, ...]


def sign(word: str, colour: str) -> Image.Image:
    image = Image.new("RGB", (512, 128), colour)
    ImageDraw.Draw(image).text((40, 10), word, fill="white", font_size=96)
    return image


def messages(turns: list[Turn], sdk: str) -> Any:
    def part(item: Any) -> dict[str, Any]:
        if isinstance(item, str):
            return {"type": "text", "text": item}
        data = base64.b64encode(saved(item)).decode()
        if sdk == "openai":
            return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return {"type": "image", "source": source}

    return [{"role": role, "content": list(map(part, items))} for role, *items in turns]


class Reference:
    """Greedy replies from transformers, in float32 as a worker's are on a CPU."""

    def __init__(self) -> None:
        torch.set_num_threads(THREADS)
        self._processor = AutoProcessor.from_pretrained(MODEL)
        self._model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
        self._passes: list[float] = []
        self._model.register_forward_hook(lambda *_: self._passes.append(time.perf_counter()))

    def reply(self, turns: list[Turn]) -> tuple[tuple[str, int], float]:
        """The text and the prompt's length, and the seconds to the first token."""
        self._passes.clear()
        start = time.perf_counter()
        prompt, ids, _ = stock_reply(self._model, self._processor, turns, TOKENS)
        text = self._processor.decode(ids, skip_special_tokens=True).strip()
        return (text, len(prompt)), self._passes[0] - start


class Served:
    """The same through both SDKs."""

    def __init__(self, url: str) -> None:
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)

    def stream(self, turns: list[Turn]) -> Any:
        return self.openai.chat.completions.create(
            model=MODEL,
            messages=messages(turns, "openai"),
            temperature=0,
            max_tokens=TOKENS,
            stream=True,
            stream_options={"include_usage": True},
        )

    def reply(self, turns: list[Turn]) -> tuple[tuple[str, int], float]:
        start, first, text = time.perf_counter(), 0.0, ""
        for chunk in self.stream(turns):
            if chunk.choices and (piece := chunk.choices[0].delta.content):
                first, text = first or time.perf_counter() - start, text + piece
        return (text.strip(), chunk.usage.prompt_tokens), first

    def anthropic_reply(self, turns: list[Turn]) -> tuple[str, int]:
        reply: Any = self.anthropic.messages.create(
            model=MODEL,
            messages=messages(turns, "anthropic"),
            max_tokens=TOKENS,
            extra_body={"temperature": 0},
        )
        prompt = reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0)
        return reply.content[0].text.strip(), prompt

    def reply_beside_text(self, turns: list[Turn]) -> tuple[tuple[str, int], float]:
        """With the longest pause, meanwhile, of a stream of text."""
        beside = self.openai.completions.create(
            model=MODEL,
            prompt="Once",
            max_tokens=4000,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        with beside, ThreadPoolExecutor() as threads:
            next(beside)
            times, replying = [time.perf_counter()], threads.submit(self.reply, turns)
            while not replying.done():
                next(beside)
                times.append(time.perf_counter())
        return replying.result()[0], max(after - before for before, after in pairwise(times))


def cpu_seconds_until_idle(worker: psutil.Process) -> float:
    before = sum(worker.cpu_times()[:2])
    wait_for(lambda: worker.cpu_percent(1) < 10, timeout=300)
    return sum(worker.cpu_times()[:2]) - before


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def main() -> None:
    one: list[Turn] = [("user", sign("STOP", "red"), "What does the sign say?")]
    two = [*one, ("assistant", "Stop."), ("user", "And this one?", sign("EXIT", "green"))]
    reference = Reference()
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, MODEL) as cluster:
        served = Served(cluster.add_gateway().url)
        worker = psutil.Process(cluster.add_worker(served_name=MODEL, threads=THREADS).pid)

        expected, stock_seconds = reference.reply(one)
        before = sum(worker.cpu_times()[:2])
        found, seconds = served.reply(one)
        tile_seconds = (sum(worker.cpu_times()[:2]) - before) / TILES
        report(transformers=expected, openai=found, anthropic=served.anthropic_reply(one))
        report(first_token_seconds=round(seconds, 2), transformers=round(stock_seconds, 2))

        (expected, _), (found, pause) = reference.reply(two), served.reply_beside_text(two)
        report(transformers=expected, openai=found, anthropic=served.anthropic_reply(two))
        report(longest_pause_seconds=round(pause, 2))

        before = sum(worker.cpu_times()[:2])
        with served.stream([("user", sign("SLOW", "blue"), "And this?")]):
            wait_for(lambda: sum(worker.cpu_times()[:2]) - before > tile_seconds / 2)
        report(tiles_after_a_stop=round(cpu_seconds_until_idle(worker) / tile_seconds, 2))


if __name__ == "__main__":
    main()
