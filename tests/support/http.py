"""Shorthands for the HTTP routes."""

import json

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": CITY | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "time"})]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def ask(text):
    return [{"role": "user", "content": text}]


def body_for(route, text, **options):
    """The same request for any of the three routes."""
    field = {"completions": "prompt", "chat/completions": "messages", "responses": "input"}[route]
    return {field: ask(text) if field == "messages" else text, **options}


def payloads(lines):
    """What a stream's `data:` lines hold."""
    found = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
    return [each if each == "[DONE]" else json.loads(each) for each in found]


def stream(gateway, route, body):
    response = gateway.http.post(f"/v1/{route}", json=body | {"stream": True})
    assert response.status_code == 200, response.text
    return payloads(response.text.split("\n"))


def numbered(lines):
    """A generation's SSE lines as (id, event) for each logged event."""
    id = None
    for line in lines:
        if line.startswith("id: "):
            id = line.removeprefix("id: ")
        elif line.startswith("data: ") and id:
            yield id, json.loads(line.removeprefix("data: "))
            id = None
