"""The playground when a hand slips, the network fails or the context is full."""

import pytest
from playwright.sync_api import expect

from tests.support.cluster import wait_for
from tests.support.models import CONTEXT
from tests.support.playground import contents, ends, last, press, record_commands, say, visit
from tests.support.ports import free_port
from tests.support.proxy import Proxy


class Network(Proxy):
    """The way from a page to a gateway, which a test can cut."""

    def __init__(self, gateway):
        super().__init__(gateway.port)
        self.url, self._gateway = f"http://127.0.0.1:{self.port}", gateway

    def cut(self):
        self.target = free_port()
        self.drop()

    def mend(self):
        self.target = self._gateway.port


@pytest.fixture
def network(system):
    network = Network(system.gateway)
    yield network
    network.kill()


def test_a_double_click_sends_one_reply_or_stops_it(page, system):
    commands = record_commands(page)
    script = system.script("abc", endless=True)
    visit(page, system.gateway)
    page.get_by_label("Message").fill(script.prompt)
    page.get_by_role("button", name="Send").dblclick(delay=30)
    expect(last(page, "reply")).to_contain_text("abcabc")
    assert [command["type"] for command in commands] == ["generate"]
    page.get_by_label("Message").fill("not yet")
    page.get_by_role("button", name="Stop").dblclick(delay=200)
    ends(page, "Stopped")
    expect(page.locator(".turn")).to_have_count(1)


def test_a_turn_is_sent_as_shown_or_is_marked(page, system):
    commands = record_commands(page)
    failing, slow = system.script("abc", fault="raise"), system.script("abc", gated=True)
    cut, final = system.script("abc", fault="raise", fault_at=2), system.script("red")
    visit(page, system.gateway)
    say(page, failing.prompt)
    ends(page, "Failed")
    say(page, slow.prompt)
    wait_for(lambda: slow.entered)
    press(page, "Stop")
    ends(page, "Stopped")  # while the model is still in its prefill
    say(page, cut.prompt)
    slow.allow()
    ends(page, "Failed")
    say(page, final.prompt)
    ends(page, "Finished")
    marked = [note.is_visible() for note in page.get_by_text("left out of later requests").all()]
    assert marked == [True, True, False, False]
    assert contents(commands[-1]) == [cut.prompt, "ab", final.prompt]


def test_trying_again_keeps_the_reply_until_the_new_one_is_accepted(page, system, network):
    script = system.script("red")
    page.clock.install()
    visit(page, network)
    say(page, script.prompt)
    ends(page, "Finished")
    page.route("**/v1/models", lambda route: None)  # so that the page doesn't notice first
    network.cut()
    press(page, "Try again")
    expect(last(page, "problem")).to_contain_text("Couldn't try again: can't reach")
    expect(last(page, "reply")).to_have_text("red")
    page.unroute_all(behavior="ignoreErrors")
    network.mend()
    page.reload()
    expect(page.get_by_label("Model")).to_be_enabled()
    expect(last(page, "reply")).to_have_text("red")
    script.rewrite("ab")
    press(page, "Try again")
    expect(page.locator(".reply")).to_have_text(["ab"])
    expect(last(page, "problem")).to_be_hidden()


def test_a_long_outage_is_waited_out_and_a_stop_in_one_shows_at_once(page, system, network):
    commands = record_commands(page)
    first, second = system.script("abcd", gated=True), system.script("x", endless=True, gated=True)
    page.clock.install()
    visit(page, network)
    say(page, first.prompt)
    first.allow(2)
    expect(last(page, "reply")).to_have_text("ab")
    network.cut()
    first.allow()
    for _ in range(3):
        expect(last(page, "problem")).to_contain_text("can't reach a gateway")
        with page.expect_websocket() as attempt:
            page.clock.fast_forward(70_000)
        while not attempt.value.is_closed():
            page.wait_for_timeout(10)
    ends(page, "Reconnecting")
    network.mend()
    ends(page, "Finished")
    expect(last(page, "reply")).to_have_text("abcd")

    expect(page.get_by_label("Model")).to_be_enabled()
    say(page, second.prompt)
    second.allow(2)
    expect(last(page, "reply")).to_have_text("xx")
    id = commands[-1]["id"]
    network.cut()
    ends(page, "Reconnecting")
    press(page, "Stop")
    ends(page, "Stopped")
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    second.allow(4)  # the model goes on while the stop is on its way
    wait_for(lambda: system.gateway.generation(id)["text"].startswith("xxx"))
    network.mend()
    while commands[-1] != {"type": "stop", "id": id}:
        page.wait_for_timeout(10)
    second.allow()
    assert wait_for(lambda: system.gateway.generation(id)["finish_reason"]) == "user_stopped"
    expect(last(page, "reply")).to_have_text(system.gateway.generation(id)["text"])
    ends(page, "Stopped")


def test_two_tabs_keep_each_others_settings_and_their_own_drafts(page, system):
    other = page.context.new_page()
    for tab in (page, other):
        visit(tab, system.gateway)
    page.get_by_label("System prompt").fill("Be brief.")
    expect(other.get_by_label("System prompt")).to_have_value("Be brief.")
    other.get_by_label("Top-k").fill("5")
    expect(page.get_by_label("Top-k")).to_have_value("5")
    page.get_by_label("Message").fill("Half a\nthought")
    page.reload()
    other.reload()
    for tab, draft in ((page, "Half a\nthought"), (other, "")):
        expect(tab.get_by_label("System prompt")).to_have_value("Be brief.")
        expect(tab.get_by_label("Top-k")).to_have_value("5")
        expect(tab.get_by_label("Message")).to_have_value(draft)
    press(other, "Reset")
    expect(page.get_by_label("Top-k")).to_have_value("")


def test_a_number_is_sent_as_meant_or_questioned(page, system):
    commands = record_commands(page)
    prompt = system.script("red").prompt
    visit(page, system.gateway)
    wrong = [("Max tokens", "1,000"), ("Seed", "9" * 20), ("Top-p", "0.5.1"), ("Top-p", ",")]
    for label, typed in wrong:
        box = page.get_by_label(label)
        box.clear()
        box.press_sequentially(typed)
        say(page, prompt)
        expect(box).to_be_focused()
        complaint = box.evaluate("box => box.validationMessage")
        assert complaint.startswith(f"{label} takes") and str(2**53 - 1) not in complaint
        box.clear()
    page.get_by_label("Temperature").clear()
    page.get_by_label("Temperature").press_sequentially("0,7")
    say(page, prompt)
    ends(page, "Finished")
    assert [command["temperature"] for command in commands] == [0.7]
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("")


def test_a_full_context_offers_a_way_forward(page, system):
    commands = record_commands(page)
    prompt = system.script("ab").prompt + "z" * (CONTEXT * 2 // 3)
    visit(page, system.gateway)
    for state in ("Finished", "Failed"):
        say(page, prompt)
        ends(page, state)
    press(page, "Leave out older turns")
    ends(page, "Finished")
    assert contents(commands[-1]) == [prompt]
    expect(page.locator(".turn:first-child .left-out")).to_be_visible()

    say(page, system.script("a", endless=True).prompt + "z" * (CONTEXT // 3 - 170))
    ends(page, "Reached the token limit")
    expect(last(page, "advice")).to_be_visible()

    press(page, "New chat")
    say(page, prompt * 2)
    expect(last(page, "advice")).to_contain_text("context is full")
    expect(last(page, "make-room")).to_be_hidden()
    press(page, "Edit the message")
    expect(page.get_by_label("Message")).to_have_value(prompt * 2)
    expect(page.locator(".turn")).to_have_count(0)


def test_long_numbers_fit_their_boxes_on_the_narrowest_phone(browser, system):
    phone = {"viewport": {"width": 320, "height": 640}, "is_mobile": True, "has_touch": True}
    with browser.new_context(**phone) as context:
        page = context.new_page()
        visit(page, system.gateway)
        press(page, "Settings")
        for label, value in (("Seed", str(2**53 - 1)), ("Max tokens", "1048576")):
            page.get_by_label(label).fill(value)
            assert page.get_by_label(label).evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_key_can_be_changed(page, system, locked):
    commands = record_commands(page)
    headers = {"authorization": f"Bearer {locked.key}"}
    token = locked.http.post("/v1/tokens", json={"subject": "ann"}, headers=headers).json()["token"]
    page.goto(locked.url)
    box = page.get_by_label("Key", exact=True)
    box.fill(locked.key)
    box.press("Enter")
    for button, key in (("Cancel", locked.key), ("Continue", token)):
        press(page, "Change key")
        box.fill("a-typo")
        box.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That key is wrong or has expired.")
        box.fill(token)
        press(page, button)
        press(page, "New chat")
        expect(page.get_by_label("Model")).to_be_enabled()
        say(page, system.script("red").prompt)
        ends(page, "Finished")
        assert commands[-2] == {"type": "auth", "token": key}


def test_older_turns_come_back_if_leaving_them_out_did_not_help(page, system):
    commands = record_commands(page)
    first, second = system.script("red").prompt, system.script("ab").prompt
    visit(page, system.gateway)
    say(page, first)
    ends(page, "Finished")
    say(page, "z" * 2 * CONTEXT)
    press(page, "Leave out older turns")
    expect(last(page, "edit")).to_be_visible()
    expect(last(page, "make-room")).to_be_hidden()
    assert len(contents(commands[-1])) == 1
    expect(page.locator(".turn:first-child .left-out")).to_be_hidden()
    press(page, "Edit the message")
    say(page, second)
    expect(last(page, "reply")).to_have_text("ab")
    assert contents(commands[-1]) == [first, "red", second]


def test_a_try_that_fails_in_mid_reply_gives_the_good_reply_back(page, system):
    script = system.script("a", "b", fault="raise", fault_at=4)
    visit(page, system.gateway)
    say(page, script.prompt)
    ends(page, "Finished")
    script.rewrite(*"uvwxyz")
    script.allow(2)
    press(page, "Try again")
    expect(last(page, "reply")).to_have_text("uv")
    page.reload()
    script.allow()
    expect(last(page, "problem")).to_contain_text("Couldn't try again")
    expect(last(page, "reply")).to_have_text("ab")
    ends(page, "Finished")


def test_a_complaint_about_an_outage_ends_with_it(page, system, network):
    visit(page, network)
    say(page, system.script("red").prompt)
    ends(page, "Finished")
    for act in (lambda: press(page, "Try again"), lambda: say(page, "Hello")):
        network.cut()
        act()
        expect(last(page, "problem")).to_contain_text("can't reach a gateway")
        expect(page.get_by_label("Model")).to_be_disabled()
        network.mend()
        expect(last(page, "problem")).to_be_hidden()
    ends(page, "Cut off by an outage")


def test_enter_right_after_escape_sends(page, system):
    stuck, following = system.script("abc", gated=True), system.script("red")
    stuck.allow(1)
    page.clock.install()
    visit(page, system.gateway)
    say(page, stuck.prompt)
    expect(last(page, "reply")).to_have_text("a")
    page.get_by_label("Message").fill(following.prompt)
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 5)
    page.keyboard.press("Escape")
    page.keyboard.press("Enter")
    page.clock.resume()
    stuck.allow()
    expect(page.locator(".state")).to_have_text(["Stopped", "Finished"])
    expect(page.locator(".reply")).to_have_text(["a", "red"])


def test_new_chat_stops_its_own_reply_but_not_that_of_the_tab_it_copies(page, system):
    commands = record_commands(page)
    script = system.script("a", endless=True, gated=True)
    script.allow(2)
    visit(page, system.gateway)
    say(page, script.prompt)
    expect(last(page, "reply")).to_have_text("aa")
    with page.expect_popup() as opened:  # which gets a copy of the tab's storage
        page.evaluate("dispatchEvent(new Event('pagehide')), void open(location)")
    copy = opened.value
    script.allow(3)
    expect(last(copy, "reply")).to_have_text("aaa")
    press(copy, "New chat")
    expect(copy.locator(".turn")).to_have_count(0)
    script.allow(20)
    expect(last(page, "reply")).to_have_text("a" * 20)
    press(page, "New chat")
    script.allow()
    id = commands[0]["id"]
    assert wait_for(lambda: system.gateway.generation(id)["finish_reason"]) == "user_stopped"


def test_a_reply_that_has_expired_is_named_in_words(page, system):
    commands = record_commands(page)
    script = system.script("abc", gated=True)
    script.allow(1)
    visit(page, system.gateway)
    say(page, script.prompt)
    expect(last(page, "reply")).to_have_text("a")
    page.goto("about:blank")
    script.allow()
    system.gateway.client().delete(commands[0]["id"])
    page.goto(system.gateway.url)
    expect(last(page, "problem")).to_have_text("The server no longer has this reply.")


def test_on_a_phone_a_tap_only_closes_the_settings_and_enter_adds_a_line(browser, system):
    phone = {"viewport": {"width": 390, "height": 700}, "is_mobile": True, "has_touch": True}
    with browser.new_context(**phone) as context:
        page = context.new_page()
        commands = record_commands(page)
        visit(page, system.gateway)
        idea = page.get_by_role("button", name="Write a Python function").bounding_box()
        page.get_by_role("button", name="Settings").tap()
        page.touchscreen.tap(idea["x"] + 4, idea["y"] + idea["height"] / 2)
        expect(page.get_by_label("Top-p")).to_be_hidden()
        prompt = system.script("red").prompt
        say(page, prompt)
        page.keyboard.type("more")
        page.get_by_role("button", name="Send").tap()
        ends(page, "Finished")
        assert [contents(command) for command in commands] == [[f"{prompt}\nmore"]]
