"""The playground's Markdown, drawn in Chromium."""

import random
import re

import pytest
from markdown_it import MarkdownIt

DRAW = """async () => {
  const { ReplyText } = await import("/playground/format.js");
  window.draw = (chunks) => {
    const container = document.createElement("div"), reply = new ReplyText(container);
    let text = "";
    for (const chunk of chunks) reply.show((text += chunk), "");
    return container;
  };
}"""
REFERENCE = MarkdownIt("commonmark", {"html": False})
ATOMS = ["*", "**", "`", "``", "```", "\n```\n", "\n```py\n", "\n", "\n\n", "\r\n", "# ", "\n## "]
ATOMS += [" ", " **", "** ", "(", ")", ".", "a", "word", "2", "日本", "😀", "<b>", "long " * 90]
ATOMS += [" *", "* ", "***", "\n- ```\n", "\n  ", "\U0001d49c"]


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


def styled(markup):
    """What is styled and how, without the tags of blocks that the playground leaves as text."""
    markup = re.sub(
        r'<pre data-language="(.*?)"><code>', r'<pre><code class="language-\1">', markup
    )
    markup = markup.replace("\n</code>", "</code>").replace("&quot;", '"')
    return re.findall(
        r"<pre>.*?</pre>|</?(?:strong|em|code)>|[a-zA-Z]+(?![^<>]*>)", markup, re.DOTALL
    )


def test_emphasis_and_code_spans_are_commonmarks(tab):
    cases = ["**Use `a*b` now**", "***a***", "**Step 1:**Do", "**Step 1:** Do", "**Step**Do", "*a*"]
    cases += ["***a** b*", "***a* b**", "**a *b* c**", "*a **b***", "**`a`**", "`` `a` ``", "**a*"]
    cases += [r"\*a\* and **b\***", "Note:**a**-**b**/**c**", "**a `**` b", '*"**a**"*', "**<i>**"]
    draws = random.Random(4)
    marks = ["", "", "*", "**", "***"]
    for _ in range(500):
        words = draws.choices(["a", "b:", "`c`", "`*`", '"d"', "é."], k=draws.randrange(1, 8))
        cases.append(" ".join(draws.choice(marks) + word + draws.choice(marks) for word in words))
    shown = tab.evaluate("texts => texts.map((text) => draw([text]).innerHTML)", cases)
    expected = [REFERENCE.render(text).strip().replace("&quot;", '"') for text in cases]
    assert dict(zip(cases, shown, strict=True)) == dict(zip(cases, expected, strict=True))


def test_fences_are_commonmarks(tab):
    for text in (
        "1. ```py\n   if a:\n       b\n\n   c\n   ```\n2. **Then** run",
        "- ```\n  a\n  ```\n- ~~~sh\n  b\n  ~~~\n\nafter",
        "- ```\n  a\nno *longer* code",
        "1. Run:\n   ```sh\n   make\n     all\n   ```\n2. Done",
        "~~~py\n**a**\n```\n~~\n~~~~\nafter",
        "~~~ `x`\na\n~~~",
        "```\n~~~\n    ```\n- ```\n```\nafter",
        "```a``` is a span",
    ):
        assert styled(html(tab, text)) == styled(REFERENCE.render(text)), text


def test_a_selection_outlives_the_next_tokens(tab):
    selected = """async (pieces) => {
      const { ReplyText } = await import("/playground/format.js");
      const container = document.body.appendChild(document.createElement("div"));
      const reply = new ReplyText(container);
      let text = pieces.shift();
      reply.show(text, "");
      const { firstChild, lastChild } = container.lastChild;
      getSelection().setBaseAndExtent(firstChild, 2, lastChild, 3);
      return pieces.map((piece) => (reply.show((text += piece), ""), getSelection().toString()));
    }"""
    pieces = ["A **big** red", " fox", " *jum", "ps*", " far" * 500, "\n\nEnd"]
    assert tab.evaluate(selected, pieces) == ["big re"] * 5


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
      for (const [tag, stars] of [["strong", "**"], ["em", "*"]]) {
        for (const node of reply.querySelectorAll(tag)) [node.prepend(stars), node.append(stars)];
      }
      for (const pre of reply.querySelectorAll("pre")) pre.prepend(pre.dataset.language ?? "");
      return reply.textContent;
    })"""
    cases = list(texts(seed=3))
    for text, shown in zip(cases, tab.evaluate(unstyle, cases), strict=True):
        assert re.sub(r"[\s`#]", "", shown) == re.sub(r"[\s`#]", "", text)


@pytest.mark.parametrize(
    "unit", ["word ", "A **b** `c`.\n\n", " **a", "`", "``a", " ", "```\n", "#", "*a ", "- "]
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
