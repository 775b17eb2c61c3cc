"""examples/react in Chromium: the AI SDK's own useChat against /v1/ui/chat."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.cluster import wait_for
from tests.support.node import NPM, REACT_EXAMPLE, needs_packages, react_example

pytestmark = needs_packages

CALL = '<tool_call>\n{"name": "local_time", "arguments": {"zone": "Europe/Oslo"}}\n</tool_call>'


@pytest.fixture(scope="module")
def origin(locked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("react")
    with react_example(folder, locked.url, locked.key, locked.page_port) as origin:
        yield origin


@pytest.fixture
def chat(page, system, locked, origin):
    with locked.client(api_key=locked.key) as client:
        yield Chat(page, origin, client)


class Chat:
    """The page, and the back end's view of its user's generations."""

    def __init__(self, page, origin, client):
        self.page, self.origin, self.client = page, origin, client
        self.replies, self.endings = page.locator(".assistant p"), page.locator(".assistant small")
        self.send_button = page.get_by_role("button", name="Send")
        self.open()

    def open(self):
        with self.page.expect_response("**/stream"):
            self.page.goto(self.origin)

    def say(self, text):
        self.page.get_by_label("Message").fill(text)
        self.send_button.click()

    def shows_whole(self, *texts):
        expect(self.replies).to_have_text(list(texts))
        expect(self.send_button).to_be_enabled()
        expect(self.endings).to_have_count(0)

    def generations(self):
        id = self.page.evaluate("JSON.parse(sessionStorage.chat).id")
        return self.client.generations(chat=id, subject="ann")


def test_it_installs_the_versions_that_are_tested():
    own, tested = (json.loads((each / "package.json").read_text()) for each in (REACT_EXAMPLE, NPM))
    assert own["dependencies"].items() <= tested["dependencies"].items()


def test_three_turns_one_with_a_tool_and_a_reload_in_its_second_step(chat, page, system):
    chat.say(system.script("one").prompt)
    chat.shows_whole("one")

    # The first step names the second one's script, which so shows that the history came back.
    second = system.script("two", gated=True)
    second.allow(2)
    chat.say(system.script(second.prompt, CALL).prompt)
    expect(chat.replies).to_have_text(["one", second.prompt, "tw"])
    result = page.locator("code").inner_text()
    assert result.startswith("Time in Europe/Oslo: ") and result[-1].isdigit()
    chat.open()
    second.allow()
    chat.shows_whole("one", second.prompt, "two")

    chat.say(system.script("three").prompt)
    chat.shows_whole("one", second.prompt, "two", "three")
    chat.open()
    chat.shows_whole("one", second.prompt, "two", "three")
    expect(page.locator("code")).to_have_text([result])
    expect(page.locator("article")).to_have_count(6)
    assert len(chat.generations()) == 4


def test_a_reply_that_ended_while_the_page_was_away_is_there(chat, page, system):
    script = system.script("abcdef", gated=True)
    script.allow(2)
    chat.say(script.prompt)
    expect(chat.replies).to_have_text(["ab"])
    watcher = chat.client.attach(chat.generations()[0]["id"], subject="ann")
    page.goto("about:blank")
    script.allow()
    assert "".join(token.text for token in watcher) == "abcdef"
    chat.open()
    chat.shows_whole("abcdef")


def test_stop_ends_the_models_work(chat, page, system):
    script = system.script("a", endless=True, gated=True)
    script.allow(3)
    chat.say(script.prompt)
    expect(chat.replies).to_have_text(["aaa"])
    with page.expect_response("**/stop") as answer:
        page.get_by_role("button", name="Stop").click()
    assert answer.value.status == 200
    script.allow()
    assert wait_for(lambda: chat.generations()[0]["finish_reason"]) == "user_stopped"
    chat.open()
    expect(chat.endings).to_have_text(["Stopped"])
    # One more token may be logged, and the step that overlaps its publishing is dropped.
    assert chat.generations()[0]["text"] in ("aaa", "aaaa")
    assert script.computed <= 5


def test_a_killed_gateway_never_leaves_a_cut_reply_looking_complete(chat, page, system, locked):
    second = system.script("abcdef", gated=True)
    second.allow(2)
    chat.say(system.script(second.prompt, CALL).prompt)
    expect(chat.replies).to_have_text([second.prompt, "ab"])
    locked.kill()
    try:
        second.allow()
        for _ in range(2):
            expect(page.get_by_role("alert")).to_have_text("Reconnecting…")
            expect(chat.endings).to_have_text(["Unfinished"])
            page.get_by_role("button", name="Stop").click()
            expect(page.get_by_role("alert")).to_contain_text("The reply is only paused")
            page.reload()
    finally:
        locked.start()
    locked.wait_until_up()
    chat.shows_whole(second.prompt, "abcdef")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_under_another_name_it_says_what_to_allow(page, origin):
    page.goto(origin.replace("127.0.0.1", "localhost"))
    expect(page.get_by_role("alert")).to_contain_text("is not in TOKENWIRE_CORS_ORIGINS")


def test_continue_in_a_tool_loop_and_after_the_reply_has_expired(chat, page, system):
    def stop_and_continue(script, *shown, expire=False):
        expect(chat.replies).to_have_text(list(shown))
        with page.expect_response("**/stop"):
            page.get_by_role("button", name="Stop").click()
        if expire:
            chat.client.delete(chat.generations()[0]["id"], subject="ann")
            chat.open()
        page.get_by_role("button", name="Continue").click()
        script.allow()

    # The first step is continued into a call, and the request with its result continues nothing.
    second = system.script("abcdef", gated=True)
    first = system.script(second.prompt, CALL, gated=True)
    first.allow(len(second.prompt))
    second.allow(2)
    chat.say(first.prompt)
    stop_and_continue(first, second.prompt)
    stop_and_continue(second, second.prompt, "ab")
    chat.shows_whole(second.prompt, "abcdef")
    expect(page.locator("code")).to_have_count(1)

    third = system.script("xyz", gated=True)
    third.allow(2)
    chat.say(third.prompt)
    stop_and_continue(third, second.prompt, "abcdef", "xy", expire=True)
    chat.shows_whole(second.prompt, "abcdef", "xy", "xyz")  # a script starts afresh
