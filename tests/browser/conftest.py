import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.ports import free_port
from tests.support.tools import chromium, need

expect.set_options(timeout=30_000)

# An emulated GPU, and the pages that draw each window's address bar, cost a third of a test.
LEAN = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,WebUIReloadButton,"
    "PreloadTopChromeWebUI,SpareRendererForSitePerProcess",
]


# Not for the whole session: while Playwright runs, its event loop makes `asyncio.run` raise.
@pytest.fixture(scope="module")
def browser():
    need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium(), args=LEAN)


@pytest.fixture
def page(browser):
    """A tab that fails its test on an uncaught error or a breach of the security policy."""
    problems = []
    with browser.new_context(reduced_motion="reduce") as context:  # animations are dear too
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        yield page
    assert not problems


@pytest.fixture(scope="session")
def locked(_standing_system):
    """A gateway that wants its `key`, and lets in pages from the port `page_port`."""
    key, port = "a-key-for-tests", free_port()
    origin = f"http://127.0.0.1:{port}"
    gateway = _standing_system.add_gateway(api_keys=f"shop:{key}", cors_origins=origin)
    gateway.key, gateway.page_port = key, port
    return gateway


@pytest.fixture
def pool(cluster):
    """A gateway with no workers, for a test that brings its own."""
    cluster.gateway = cluster.add_gateway()
    return cluster
