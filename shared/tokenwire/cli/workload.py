"""The requests that `tokenwire bench` sends."""

import random
from dataclasses import dataclass
from typing import Any

# Common enough to be one token each in most vocabularies.
_TEXT = """
time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work night point home
water room mother area money story fact month book eye job word business side kind head house
service friend father power hour game line end member law car city name team minute idea body
"""
WORDS = _TEXT.split()


def random_prompt(tokens: int, rng: random.Random) -> str:
    """Prompts differ from their first words on, so no server gains from a prefix cache."""
    return " ".join(rng.choices(WORDS, k=tokens))


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    options: dict[str, Any]
    chat: bool = False

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.chat else "/v1/completions"

    def body(self, model: str) -> dict[str, Any]:
        text = random_prompt(self.prompt_tokens, random.Random())
        asked = {"messages": [{"role": "user", "content": text}]} if self.chat else {"prompt": text}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return {"model": model, **asked, **streaming, **self.options}
