"""Images in the playground, the JavaScript client and the React example, on a model that sees."""

import pytest
from playwright.sync_api import expect

from tests.support.cluster import Cluster
from tests.support.node import needs_packages, react_example
from tests.support.pictures_sent import data_url, encoded, picture
from tests.support.playground import ends, last, press, record_commands, say, visit
from tests.support.ports import free_port
from tests.support.vision import save_seeing_model

SMALL = picture(size=(40, 20))
LARGE = picture(size=(1400, 1000), seed=1)  # too large for a tab's storage, once in base64
HAND_OVER = """(target, [type, data]) => {
  const files = new DataTransfer(), bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
  files.items.add(new File([bytes], `${type}.png`, { type: "image/png" }));
  const init = { bubbles: true, clipboardData: files, dataTransfer: files };
  target.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, init));
}"""


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    model = save_seeing_model(tmp_path_factory.mktemp("model"), "idefics3")
    with Cluster(tmp_path_factory.mktemp("seeing"), model) as cluster:
        cluster.gateway = cluster.add_gateway()
        cluster.add_worker()
        yield cluster


def hand_over(page, how, data):
    page.get_by_label("Message").evaluate(HAND_OVER, [how, encoded(data)])


def file(name, data):
    return {"name": name, "mimeType": "image/png", "buffer": data}


def images_in(command):
    contents = [each["content"] for each in command["messages"] if each["role"] == "user"]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def test_a_pasted_image_is_shown_answered_and_there_after_a_reload(page, seeing):
    commands = record_commands(page)
    visit(page, seeing.gateway)
    hand_over(page, "paste", LARGE)
    expect(page.get_by_role("button", name="Remove paste.png")).to_be_visible()
    page.reload()
    expect(page.get_by_label("Model")).to_be_enabled()
    say(page, seeing.script("red").prompt)
    ends(page, "Finished")
    page.reload()
    expect(last(page, "images canvas")).to_have_attribute("width", "480")
    expect(last(page, "reply")).to_have_text("red")

    expect(page.get_by_label("Model")).to_be_enabled()
    hand_over(page, "drop", picture(seed=2))
    press(page, "Remove drop.png")
    with page.expect_file_chooser() as chooser:
        press(page, "Attach an image")
    chooser.value.set_files([file("notes.png", b"Only text"), file("small.png", SMALL)])
    expect(page.get_by_role("alert")).to_contain_text("notes.png can't be read")
    press(page, "Send")  # an image needs no words
    expect(page.locator(".state")).to_have_text(["Finished"] * 2)
    assert images_in(commands[-1]) == [data_url(LARGE), data_url(SMALL)]


def test_a_model_that_cannot_see_is_offered_none(page, system):
    visit(page, system.gateway)
    expect(page.get_by_label("Attach an image")).to_be_hidden()
    hand_over(page, "paste", SMALL)
    expect(page.get_by_role("alert")).to_have_text("This model doesn't read images.")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()


def test_the_client_takes_a_blob_or_bytes(page, seeing):
    visit(page, seeing.gateway)
    prompt_sizes = """async (data) => {
      const { Client, imagePart } = await import("/tokenwire.js");
      const padded = Uint8Array.from([0, ...data]), bytes = padded.subarray(1), sizes = [];
      for (const image of [null, bytes, bytes.slice().buffer, new Blob([bytes])]) {
        const messages = [{ role: "user", content: image ? [await imagePart(image)] : "" }];
        const stream = await new Client().generate({ messages, max_tokens: 1 }).finished();
        sizes.push(stream.usage.prompt_tokens);
      }
      return [...sizes, await imagePart("cat.png").catch((error) => error.message)];
    }"""
    without, *sizes, complaint = page.evaluate(prompt_sizes, list(SMALL))
    assert sizes == [sizes[0]] * 3 and sizes[0] > without + 16
    assert complaint == "image: give a Blob or bytes"


@needs_packages
def test_the_react_example_keeps_its_images_through_a_reload(page, seeing, tmp_path):
    key, port = "a-key-for-tests", free_port()
    gateway = seeing.add_gateway(api_keys=f"shop:{key}", cors_origins=f"http://127.0.0.1:{port}")
    with react_example(tmp_path, gateway.url, key, port) as origin:
        page.goto(origin)
        page.get_by_label("Images").set_input_files(file("large.png", LARGE))
        for count, text in enumerate(("red", "ab")):
            say(page, seeing.script(text).prompt)
            expect(page.locator(".assistant p").nth(count)).to_have_text(text)
            expect(page.get_by_role("button", name="Send")).to_be_enabled()
            with page.expect_response("**/stream") as resumed:
                page.reload()
            resumed.value.finished()
            expect(page.get_by_role("button", name="Send")).to_be_enabled()
        assert page.get_by_alt_text("large.png").evaluate("image => image.naturalWidth") == 1400
