"""The playground in headless Chromium, against real processes."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.cluster import wait_for
from tests.support.diffusion import Gate
from tests.support.models import byte_tokenizer, save_model
from tests.support.playground import last, list_models, record_commands, say, visit
from tokenwire import limits


def test_send_watch_tokens_arrive_and_stop(page, system):
    commands = record_commands(page)
    script = system.script("abc", endless=True, gated=True)
    visit(page, system.gateway)
    say(page, script.prompt)
    for count, text in ((1, "a"), (2, "ab"), (4, "abca")):
        script.allow(count)
        expect(last(page, "reply")).to_have_text(text)
    script.allow()
    expect(last(page, "figures")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    expect(last(page, "state")).to_have_text("Stopped")
    id = commands[0]["id"]
    assert wait_for(lambda: system.gateway.generation(id)["finish_reason"]) == "user_stopped"
    expect(last(page, "reply")).to_have_text(system.gateway.generation(id)["text"])

    # The focus has come back to the box, and Escape stops too.
    page.keyboard.type(script.prompt + "\n")
    expect(last(page, "state")).to_have_text("Streaming")
    page.keyboard.press("Escape")
    expect(last(page, "state")).to_have_text("Stopped")

    # Trying again removes the button that had the focus.
    last(page, "retry").press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.press("Escape")
    expect(last(page, "state")).to_have_text("Stopped")


def test_a_reply_carries_on_after_a_reload(page, system):
    commands = record_commands(page)
    script = system.script("é", "日本", "cdef", gated=True)
    visit(page, system.gateway)
    say(page, script.prompt)
    script.allow(3)
    expect(last(page, "reply")).to_have_text("é日本c")
    page.reload()
    script.allow(4)
    expect(last(page, "reply")).to_have_text("é日本cd")
    script.allow()
    expect(last(page, "state")).to_have_text("Finished")
    assert [command["type"] for command in commands] == ["generate", "attach"]
    page.reload()
    expect(last(page, "reply")).to_have_text("é日本cdef")


def test_markup_stays_text(page, system):
    markup = '<script>window.ran=1</script><img src=x onerror="window.ran=1">'
    script = system.script(f"<think><i>a</i></think>{markup}\n```\n<b>\n```\n**<u>**")
    visit(page, system.gateway)
    say(page, markup + script.prompt)
    expect(last(page, "state")).to_have_text("Finished")
    expect(last(page, "prompt")).to_have_text(markup + script.prompt)
    expect(last(page, "reasoning p")).to_have_text("<i>a</i>")
    expect(last(page, "reply > *")).to_have_text([markup, "<b>", "<u>"])
    assert page.locator(".turn :is(script, img, i, u), .reply b").count() == 0
    assert page.evaluate("window.ran") is None


def test_on_a_phone_settings_and_history_go_into_the_request(page, system):
    commands = record_commands(page)
    first, second = system.script("red").prompt, system.script("abc", fault="raise").prompt
    page.set_viewport_size({"width": 360, "height": 640})
    visit(page, system.gateway)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Top-p").fill("7")
    page.keyboard.press("Escape")
    say(page, first)
    expect(page.get_by_label("Top-p")).to_be_focused()
    page.get_by_label("Top-p").fill("0.5")
    page.reload()
    expect(page.get_by_label("Model")).to_be_enabled()
    say(page, first)
    expect(last(page, "state")).to_have_text("Finished")
    say(page, second)
    expect(last(page, "state")).to_have_text("Failed")
    expect(last(page, "problem")).not_to_be_empty()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    request = commands[-1]
    assert request.keys() == {
        "type",
        "id",
        "model",
        "messages",
        "max_tokens",
        "temperature",
        "top_p",
    }
    assert request["top_p"] == 0.5
    assert [each["content"] for each in request["messages"]] == ["Be brief.", first, "red", second]


def test_a_reply_waits_in_the_queue_and_outlives_its_worker(page, pool):
    page.goto(pool.gateway.url)
    expect(page.get_by_role("status")).to_contain_text("Waiting for a worker")
    doomed = pool.add_worker(max_batch=1)
    expect(page.get_by_label("Model")).to_be_enabled()
    script = pool.script("abcdef", gated=True)
    with pool.gateway.client().generate(pool.script("x", endless=True).prompt) as ahead:
        next(ahead)
        say(page, script.prompt)
        expect(last(page, "state")).to_have_text("Number 1 in the queue")
    script.allow(3)
    expect(last(page, "reply")).to_have_text("abc")
    doomed.kill()
    script.allow()
    expect(last(page, "state")).to_have_text("Waiting for the model")
    pool.add_worker()
    expect(last(page, "state")).to_have_text("Finished")
    expect(last(page, "reply")).to_have_text("abcdef")


def test_pick_a_diffusion_model_then_one_with_no_template(page, pool, copier, tmp_path):
    commands, gate = record_commands(page), Gate(pool.folder)
    gate.allow(0)
    plain = save_model(tmp_path / "plain", tokenizer=byte_tokenizer(template=None))
    pool.add_worker(model=plain, served_name="base")
    pool.add_worker(model=copier, served_name="copier", threshold=2)  # a token per pass
    visit(page, pool.gateway)
    page.get_by_label("Model").select_option("copier")
    say(page, "hagbeddcfa")
    for passes, masks in ((1, 3), (3, 1), (6, 2)):
        gate.allow(passes)
        expect(last(page, "draft .mask")).to_have_count(masks)
    expect(last(page, "reply")).to_have_text(re.compile("^hagb[edc]{2}$"))
    gate.allow()
    expect(last(page, "state")).to_have_text("Finished")
    expect(last(page, "reply")).to_have_text("hagbeddcfa")
    expect(last(page, "draft")).to_have_count(0)

    page.get_by_label("Model").select_option("base")
    prompt = pool.script("red").prompt
    say(page, prompt)
    expect(last(page, "reply")).to_have_text("red")
    assert (commands[-1]["model"], commands[-1]["prompt"]) == ("base", prompt)


def test_it_asks_for_a_key_and_outlives_its_gateway(page, system, locked):
    page.goto(locked.url)
    box = page.get_by_label("Key", exact=True)
    box.fill("wrong")
    box.press("Enter")
    expect(page.get_by_role("alert")).to_be_visible()
    box.fill(locked.key)
    box.press("Enter")
    expect(page.get_by_label("Model")).to_be_enabled()
    script = system.script("é", "bcd", gated=True)
    say(page, script.prompt)
    script.allow(2)
    expect(last(page, "reply")).to_have_text("éb")
    locked.kill()
    script.allow()
    expect(last(page, "state")).to_have_text("Reconnecting")
    locked.start()
    expect(last(page, "reply")).to_have_text("ébcd")


def test_only_models_that_write_are_listed(page, system):
    list_models(page, [{"id": kind, "kind": kind} for kind in ("embed", "generate", "rerank")])
    visit(page, system.gateway)
    expect(page.get_by_label("Model").get_by_role("option")).to_have_text(["generate"])


def test_the_picked_model_is_picked_again_when_its_worker_is_back(page, system):
    models = [{"id": "first"}, {"id": "second"}]
    list_models(page, models)
    page.clock.install()
    visit(page, system.gateway)
    picker = page.get_by_label("Model")
    picker.select_option("second")
    gone = models.pop()
    page.clock.fast_forward(10_000)
    expect(picker).to_have_value("first")
    models.append(gone)
    page.clock.fast_forward(10_000)
    expect(picker).to_have_value("second")


def test_a_model_of_which_only_the_name_is_known_gets_a_chat(page, system):
    commands, prompt = record_commands(page), system.script("a", endless=True).prompt
    list_models(page, [{"id": "tiny", "kind": None, "chat_template": True, "max_model_len": 0}])
    visit(page, system.gateway)
    page.get_by_label("Max tokens").fill("2")
    say(page, prompt)
    expect(last(page, "state")).to_have_text("Reached the token limit")
    expect(last(page, "advice")).to_be_hidden()
    assert commands[0]["messages"] == [{"role": "user", "content": prompt}]


def test_the_system_prompt_is_kept_while_a_model_has_no_use_for_it(page, system):
    models = [{"id": "chat", "chat_template": True}, {"id": "base", "chat_template": False}]
    list_models(page, models)
    visit(page, system.gateway)
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Model").select_option("base")
    page.get_by_label("Seed").fill("1")
    page.reload()
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")


@pytest.mark.parametrize("limit", [limits.MESSAGE_BYTES, limits.REQUEST_BYTES])
def test_a_request_over_the_frame_limit_is_not_sent_again(page, system, limit):
    visit(page, system.gateway)
    outcome = page.evaluate(
        """async (limit) => {
          const { Client } = await import("/tokenwire.js");
          const events = [], onEvent = (event) => events.push(event.type);
          const client = new Client({ reconnectTimeout: 2000 });
          const stream = client.generate({ prompt: "é".repeat(limit / 2 + 1) }, { onEvent });
          return [await stream.finished().catch((error) => error.code), events];
        }""",
        limit,
    )
    assert outcome == ["too_large", []]
