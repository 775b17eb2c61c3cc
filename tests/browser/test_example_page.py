import sys
from pathlib import Path

import httpx
from playwright.sync_api import expect

from tests.support.cluster import Process, environment

SERVER = Path(__file__).parents[2] / "examples/browser/server.py"


def test_a_page_on_another_origin_streams_with_a_minted_token(page, system, locked, tmp_path):
    origin = f"http://127.0.0.1:{locked.page_port}"
    env = environment(url=locked.url, api_key=locked.key) | {"PORT": str(locked.page_port)}
    server = Process([sys.executable, SERVER], tmp_path / "server.log", env)
    try:
        server.wait_until(lambda: httpx.get(origin, trust_env=False))
        page.goto(origin)
        page.get_by_label("Question").fill(system.script("<b>", endless=True).prompt)
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#reply")).to_contain_text("<b><b>")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("status")).to_have_text("user_stopped")
        assert locked.key not in page.content()
    finally:
        server.kill()
