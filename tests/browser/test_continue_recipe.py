"""The snippets of docs/recipes/continue.md, run with the real SDKs."""

import re
from pathlib import Path

from openai import OpenAI

from tests.support.node import needs_packages, run_node

RECIPE = (Path(__file__).parents[2] / "docs/recipes/continue.md").read_text()


def snippet(language):
    return re.search(rf"```{language}\n(.*?)```", RECIPE, re.DOTALL)[1]


@needs_packages
def test_with_use_chat(system, tmp_path):
    source = """
    import { Chat } from "@ai-sdk/react";
    import { DefaultChatTransport } from "ai";

    const headers = {}, body = { max_tokens: 2 };
    const transport = new DefaultChatTransport({ api: `${url}/v1/ui/chat`, body });
    const chat = new Chat({ transport, onError(error) { throw error; } });
    const texts = (type = "text") => chat.messages.map(({ parts }) =>
      parts.filter((part) => part.type === type).map(({ text }) => text).join(""));

    await chat.sendMessage({ text: letters });
    await goOn();
    await goOn();
    assert.deepEqual(texts(), [letters, "abcdef"]);
    await regenerate();
    assert.deepEqual(texts(), [letters, "ab"]);
    await fetch(`${url}/v1/generations/${chat.messages[1].metadata.generation}`, { method: "DELETE" });
    await goOn();
    assert.deepEqual(texts(), [letters, "abab"]); // a script starts afresh in each generation

    body.max_tokens = 60;
    const edited = edit(chat.messages[0].id, thinking);
    while (!texts("reasoning")[1]) await new Promise((resolve) => setTimeout(resolve, 5));
    await answerNow();
    await edited;
    assert.equal(texts()[0], thinking);
    assert.match(texts()[1], /zzz/);
    """
    letters, thinking = system.script(*"abcdefg"), system.script("<think>", "z" * 99, endless=True)
    given = {"url": system.gateway.url, "letters": letters.prompt, "thinking": thinking.prompt}
    run_node(tmp_path, snippet("js") + source, **given)


def test_with_openais_sdk(system):
    client = OpenAI(base_url=f"{system.gateway.url}/v1", api_key="none")
    recipe = {"client": client, "model": "tiny"}
    exec(snippet("python"), recipe)
    script = system.script(*"abcd")
    messages = [{"role": "user", "content": script.prompt}]
    cut = recipe["ask"](messages, max_tokens=2)
    script.rewrite(*"wxyz")
    id, text = recipe["go_on"](messages, cut.id, "ab")
    assert text == "abyz"
    for keep, expected in ((0, "wxyz"), (1, "axyz")):
        assert recipe["regenerate"](messages, id, keep).choices[0].message.content == expected
    system.gateway.client().delete(cut.id)
    assert recipe["go_on"](messages, cut.id, "ab")[1] == "abwxyz"
    assert (
        recipe["edit"](messages, 0, system.script("red").prompt).choices[0].message.content == "red"
    )

    thinking = system.script("<think>", "z" * 60, gated=True)
    thinking.allow(12)
    messages = [{"role": "user", "content": thinking.prompt}]
    stream = client.chat.completions.create(model="tiny", messages=messages, stream=True)
    recipe["answer_now"](next(stream).id)
    thinking.allow()
    assert "z" * 20 in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
