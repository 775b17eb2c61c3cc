"""Stream a reply with the stock OpenAI SDK."""

import os

from openai import OpenAI

URL = os.environ.get("TOKENWIRE_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("TOKENWIRE_API_KEY", "none")  # the SDK insists on one

client = OpenAI(base_url=f"{URL}/v1", api_key=KEY)
with client.chat.completions.create(
    model=next(model.id for model in client.models.list() if model.kind == "generate"),
    messages=[{"role": "user", "content": input("Ask: ")}],
    max_tokens=200,
    stream=True,
) as stream:
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
print(f"\n[{chunk.choices[0].finish_reason}]")
