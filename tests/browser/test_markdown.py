"""The playground's Markdown, drawn in Chromium."""

import random
import re

import pytest

DRAW = """async () => {
  const { ReplyText } = await import("/playground/format.js");
  window.draw = (chunks) => {
    const container = document.createElement("div"), reply = new ReplyText(container);
    let text = "";
    for (const chunk of chunks) reply.show((text += chunk), "");
    return container;
  };
}"""
ATOMS = ["*", "**", "`", "``", "```", "\n```\n", "\n```py\n", "\n", "\n\n", "\r\n", "# ", "\n## "]
ATOMS += [" ", " **", "** ", "(", ")", ".", "a", "word", "2", "日本", "😀", "<b>", "long " * 90]


@pytest.fixture(scope="module")
def tab(browser, _standing_system):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(_standing_system.gateway.url)
        page.evaluate(DRAW)
        yield page


def html(tab, text):
    return tab.evaluate("text => draw([text]).innerHTML", text)


def texts(seed, count=300):
    draws = random.Random(seed)
    one_line = [atom for atom in ATOMS if "\n" not in atom]
    for index in range(count):
        yield "".join(draws.choices(ATOMS if index % 3 else one_line, k=draws.randrange(1, 90)))


def test_stars_that_are_not_emphasis_stay_as_written(tab):
    for text in (
        "x**2 + y**2 = z**2",
        "f(*args, **kwargs)",
        "f(**a, **b) and g(**c), h(**d)",
        "{**a,**b}",
        "2 ** 3 ** 4",
        "a**b**c",
        "(a+b)**2 + (c+d)**-1",
        "f(**kw) is x**(2)",
        "f(**kw) is under 10**-3, and g(**kw) is x**.5",
        "src/**/tests/**/a.py and **/b/** too",
        "char **argv, char **envp",
        "a * b * c, __init__ and snake_case_name",
    ):
        assert html(tab, text) == f"<p>{text}</p>"


def test_what_is_styled(tab):
    for text, expected in {
        "**Note:** it is (**very**) **big**.": "<p><strong>Note:</strong> it is (<strong>very</strong>) <strong>big</strong>.</p>",
        "这是**重点**内容": "<p>这是<strong>重点</strong>内容</p>",
        "`a**b**` and ``c`d``": "<p><code>a**b**</code> and <code>c`d</code></p>",
        "# Title\none\ntwo\n\nthree": "<h3>Title</h3><p>one\ntwo</p><p>three</p>",
        "````py\n# **a**\n\n```\n````\nb": '<pre data-language="py"><code># **a**\n\n```</code></pre><p>b</p>',
        "```\nunfinished": "<pre><code>unfinished</code></pre>",
    }.items():
        assert html(tab, text) == expected


def test_any_split_gives_the_same_elements(tab):
    draws = random.Random(1)
    cases = [
        [text, sorted(draws.choices(range(2 * len(text)), k=draws.choice([2, 20, 200])))]
        for text in texts(seed=2)
    ]
    differing = """cases => cases.filter(([text, cuts]) => {
      const chunks = [0, ...cuts].map((from, index) => text.slice(from, cuts[index]));
      return draw(chunks).innerHTML !== draw([text]).innerHTML;
    })"""
    assert tab.evaluate(differing, cases) == []


def test_no_text_is_lost(tab):
    """With the markers put back around what is styled, every character but spacing is there."""
    unstyle = """texts => texts.map((text) => {
      const reply = draw([text]);
      for (const bold of reply.querySelectorAll("strong")) bold.replaceWith(`**${bold.textContent}**`);
      for (const pre of reply.querySelectorAll("pre")) pre.prepend(pre.dataset.language ?? "");
      return reply.textContent;
    })"""
    cases = list(texts(seed=3))
    for text, shown in zip(cases, tab.evaluate(unstyle, cases), strict=True):
        assert re.sub(r"[\s`#]", "", shown) == re.sub(r"[\s`#]", "", text)


@pytest.mark.parametrize(
    "unit", ["word ", "A **b** `c`.\n\n", " **a", "`", "``a", " ", "```\n", "#"]
)
def test_work_is_linear(tab, unit):
    """Counted, not timed: the characters that patterns are given, and the nodes that are added."""
    work = """(text) => {
      const { exec } = RegExp.prototype, { appendChild } = Node.prototype;
      let work = 0;
      RegExp.prototype.exec = function (input) { work += input.length; return exec.call(this, input); };
      Node.prototype.appendChild = function (node) { work++; return appendChild.call(this, node); };
      draw(Array.from({ length: text.length / 50 }, (_, index) => text.substr(index * 50, 50)));
      [RegExp.prototype.exec, Node.prototype.appendChild] = [exec, appendChild];
      return work;
    }"""
    short, long = (tab.evaluate(work, (unit * size)[:size]) for size in (5000, 20_000))
    assert 0 < long < 5 * short
