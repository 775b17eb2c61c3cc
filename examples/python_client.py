"""Stream a reply with Tokenwire's Python client, then replay it by its id."""

import os

from tokenwire import Client

URL = os.environ.get("TOKENWIRE_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("TOKENWIRE_API_KEY")
messages = [{"role": "user", "content": input("Ask: ")}]

with Client(URL, api_key=KEY) as client:
    # Leaving this block early, by Ctrl-C for example, stops the model.
    with client.generate(messages=messages, max_tokens=200) as stream:
        for token in stream:
            print(token.text, end="", flush=True)
    print(f"\n[{stream.finish_reason}]")

    replay = client.attach(stream.id)
    print(f"Replayed {len(list(replay))} tokens of {replay.id}")
