"""Continue, Answer now and another try from a word, in the playground."""

from playwright.sync_api import expect

from tests.support.cluster import wait_for
from tests.support.playground import contents, ends, last, press, record_commands, say, visit


def generates(commands):
    return [command for command in commands if command["type"] == "generate"]


def click_word(page, part, word):
    middle = """(element, word) => {
      const nodes = document.createNodeIterator(element, NodeFilter.SHOW_TEXT);
      let node;
      while (!(node = nodes.nextNode()).data.includes(word));
      const range = new Range(), at = node.data.indexOf(word);
      range.setStart(node, at), range.setEnd(node, at + word.length);
      const { x, y, width, height } = range.getBoundingClientRect();
      return [x + width / 2, y + height / 2];
    }"""
    page.mouse.click(*last(page, part).evaluate(middle, word))


def test_a_cut_or_stopped_reply_is_continued_across_reloads(page, system):
    commands = record_commands(page)
    script = system.script(*"abcdefg", gated=True)
    visit(page, system.gateway)
    say(page, system.script("red").prompt)
    ends(page, "Finished")
    expect(last(page, "continue")).to_be_hidden()
    page.get_by_label("Max tokens").fill("2")
    say(page, script.prompt)
    script.allow(4)
    ends(page, "Reached the token limit")
    page.reload()
    page.get_by_label("Max tokens").fill("100")
    press(page, "Continue")
    expect(last(page, "reply")).to_have_text("abcd")
    page.reload()
    press(page, "Stop")
    ends(page, "Stopped")
    press(page, "Continue")
    script.allow()
    ends(page, "Finished")
    page.reload()
    expect(page.locator(".reply")).to_have_text(["red", "abcdefg"])
    _, first, second, third = generates(commands)
    assert second["continue_from"] == {"id": first["id"], "after": 3}
    assert third["continue_from"]["id"] == second["id"]
    assert first["messages"] == third["messages"]


def test_a_reply_that_has_expired_is_continued_from_its_text(page, system):
    commands = record_commands(page)
    script = system.script(*"ab cd")
    visit(page, system.gateway)
    page.get_by_label("Max tokens").fill("2")
    say(page, script.prompt)
    ends(page, "Reached the token limit")
    system.gateway.client().delete(commands[0]["id"])
    script.rewrite(*" xyz")
    press(page, "Continue")
    expect(last(page, "reply")).to_have_text("ab x")
    ends(page, "Reached the token limit")
    assert commands[-1]["continue_final_message"]
    assert contents(commands[-1]) == [script.prompt, "ab"]
    page.reload()
    press(page, "Continue")
    expect(last(page, "reply")).to_have_text("ab xyz")
    assert commands[-1]["continue_from"] == {"id": commands[-2]["id"], "after": 3}


def test_another_try_keeps_what_is_before_the_clicked_word(page, system):
    commands = record_commands(page)
    script = system.script("<think>so it is</think>", "**one** two `six` ten")
    visit(page, system.gateway)
    say(page, script.prompt)
    ends(page, "Finished")
    page.reload()
    script.rewrite("<think>SO IT IS</think>", "**ONE** TWO `SIX` TEN")
    click_word(page, "reply", "six")
    script.allow(0)
    press(page, "Try again from here")
    wait_for(lambda: page.evaluate("1") and len(generates(commands)) == 2)
    page.reload()
    script.allow()
    expect(last(page, "reply")).to_have_text("one two SIX TEN")
    ends(page, "Finished")
    expect(last(page, "reasoning p")).to_have_text("so it is")

    last(page, "reasoning summary").click()
    click_word(page, "reasoning p", "it")
    press(page, "Try again from here")
    expect(last(page, "reply")).to_have_text("ONE TWO SIX TEN")
    expect(last(page, "reasoning p")).to_have_text("so IT IS")
    assert len({command.get("seed") for command in generates(commands)}) == 3


def test_answer_now_ends_the_thinking_across_a_reload(page, system):
    commands = record_commands(page)
    script = system.script("<think>", "z" * 60, gated=True)
    script.allow(12)
    visit(page, system.gateway)
    say(page, script.prompt)
    expect(last(page, "reasoning p")).to_contain_text("zzz")
    page.reload()
    press(page, "Answer now")
    while commands[-1]["type"] != "end_thinking":
        page.wait_for_timeout(10)
    page.reload()
    expect(last(page, "answer-now")).to_be_hidden()
    script.allow()
    ends(page, "Finished")
    assert len(last(page, "reasoning p").text_content()) <= 14
    expect(last(page, "reply")).to_contain_text("z" * 20)
