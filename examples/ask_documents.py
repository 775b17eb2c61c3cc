"""Answer questions about a folder of text files: embed, rerank and generate on one Tokenwire."""

import os
import sys
import textwrap
from pathlib import Path

import httpx
from openai import OpenAI

URL = os.environ.get("TOKENWIRE_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("TOKENWIRE_API_KEY", "none")  # the SDK insists on one
CANDIDATES, PASSAGES = 20, 3  # found by their vectors, and kept by the reranker

client = OpenAI(base_url=f"{URL}/v1", api_key=KEY)
http = httpx.Client(base_url=URL, headers={"Authorization": f"Bearer {KEY}"}, timeout=600)
models = {model.kind: model.id for model in client.models.list()}
if missing := {"embed", "rerank", "generate"} - models.keys():
    sys.exit(f"Start a worker for each kind of model; there is none to {' or '.join(missing)}")


def embed(texts, input_type):
    options = {"input_type": input_type, "truncation": "auto"}
    for start in range(0, len(texts), 512):
        some = texts[start : start + 512]
        answer = client.embeddings.create(model=models["embed"], input=some, extra_body=options)
        yield from (each.embedding for each in answer.data)


def cosine(a, b):
    dot = sum(x * y for x, y in zip(a, b, strict=True))
    return dot / (sum(x * x for x in a) * sum(y * y for y in b)) ** 0.5


folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
passages = [
    (str(file.relative_to(folder)), text)
    for file in sorted([*folder.rglob("*.txt"), *folder.rglob("*.md")])
    for paragraph in file.read_text(encoding="utf-8").split("\n\n")
    for text in textwrap.wrap(paragraph, 600)
]
if not passages:
    sys.exit(f"{folder} has no .txt or .md file with text")
vectors = list(embed([text for _, text in passages], "document"))

print(f"Read {len(passages)} passages. Ask a question on each line.")
for question in filter(None, map(str.strip, sys.stdin)):
    (wanted,) = embed([question], "query")
    nearest = sorted(range(len(passages)), key=lambda index: -cosine(wanted, vectors[index]))
    candidates = [passages[index] for index in nearest[:CANDIDATES]]

    texts = [text for _, text in candidates]
    body = {"model": models["rerank"], "query": question, "documents": texts, "top_n": PASSAGES}
    results = http.post("/v1/rerank", json=body).raise_for_status().json()["results"]
    best = [candidates[result["index"]] for result in results]

    context = "\n\n".join(text for _, text in best)
    prompt = f"{context}\n\nAnswer from the text above: {question}"
    with client.chat.completions.create(
        model=models["generate"],
        messages=[{"role": "user", "content": prompt}],
        max_tokens=200,
        stream=True,
    ) as stream:
        for chunk in stream:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
    print(f"\n[from {', '.join(sorted({name for name, _ in best}))}]")
