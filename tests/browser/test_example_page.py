import httpx
import pytest
from playwright.sync_api import expect

from tests.support.cluster import Process, environment, wait_for
from tests.support.installs import as_its_reader


@pytest.fixture(scope="module")
def origin(locked, tmp_path_factory):
    origin = f"http://127.0.0.1:{locked.page_port}"
    env = environment(url=locked.url, api_key=locked.key) | {"PORT": str(locked.page_port)}
    log = tmp_path_factory.mktemp("page") / "server.log"
    server = Process(as_its_reader("browser/server.py"), log, env)
    try:
        server.wait_until(lambda: httpx.get(origin, trust_env=False))
        yield origin
    finally:
        server.kill()


def ask(page, text):
    page.get_by_label("Question").fill(text)
    page.get_by_role("button", name="Ask").click()


def test_a_page_on_another_origin_streams_with_a_minted_token(page, system, locked, origin):
    script = system.script("<b>", endless=True, gated=True)
    script.allow(6)
    page.goto(origin)
    ask(page, script.prompt)
    expect(page.locator("#reply")).to_contain_text("<b><b>")
    page.get_by_role("button", name="Stop").click()
    script.allow()
    expect(page.get_by_role("status")).to_have_text("user_stopped")
    with locked.client(api_key=locked.key) as client:
        ending = wait_for(lambda: client.generations(subject="ann")[0]["finish_reason"])
    assert ending == "user_stopped"
    assert locked.key not in page.content()


@pytest.mark.parametrize("answered", [0, 1], ids=["the page's call", "the client's call"])
def test_stop_works_while_it_waits_for_its_token(page, system, origin, answered):
    calls = []

    def answer(route):
        calls.append(route)
        if len(calls) <= answered:
            route.continue_()

    page.route("**/token", answer)
    page.goto(origin)
    ask(page, system.script("red").prompt)
    while len(calls) <= answered:
        page.wait_for_timeout(10)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_have_text("user_stopped")
    calls[-1].abort()
    page.unroute_all()
    ask(page, system.script("ab").prompt)
    expect(page.locator("#reply")).to_have_text("ab")


def test_it_says_that_its_gateway_is_down_and_works_once_it_is_up(page, system, locked, origin):
    prompt = system.script("red").prompt
    locked.kill()
    try:
        page.goto(origin)
        ask(page, prompt)
        expect(page.get_by_role("status")).to_have_text(f"no gateway answers at {locked.url}")
    finally:
        locked.start()
    locked.wait_until_up()
    ask(page, prompt)
    expect(page.locator("#reply")).to_have_text("red")


def test_under_another_name_it_says_what_to_allow(page, origin):
    other = origin.replace("127.0.0.1", "localhost")
    page.goto(other)
    ask(page, "Hello")
    expect(page.get_by_role("status")).to_contain_text(
        f"'{other}' is not in TOKENWIRE_CORS_ORIGINS"
    )
