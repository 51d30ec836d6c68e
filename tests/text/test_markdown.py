"""Markdown's words are found, and nothing that is written in their place changes its structure."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from blockdraft.text.documents.markdown import MARKDOWN, escape, with_source_structure
from tests.test_linear_time import assert_linear
from tests.text.formats import read_by_model, rewritten

PAGE = """\
---
title: Keep this
---
# Opening *hours* {#hours}

The shop
========

> It opens at
> nine &amp; shuts at `5 pm`.

- [x] Bring a [large bag](bags.md "Bags") and 2 \\* 3 coins
  1. See [the map][map], [map] or <https://example.com>

```sh
make clean all
```

    indented code

| Day | Note |
| --- | :-: |
| Monday | Tea \\| coffee |

First line\\
second line[^1] ![a map](map.png)

:::note
Press <kbd>Enter</kbd> for $x * y$.
:::

<p align="center">A fine shop</p>

<!-- A comment -->

[map]: https://example.com/map "The map"
[^1]: Café au lait.
"""
# This is another parser than the one under test.
ORACLE = MarkdownIt("commonmark").enable(["table", "strikethrough"])
SYNTAX = [*"*_`[]()<>#-+=|~\\!&:\n ", "a", "b ", "1.", "```", "&amp;", "<b>", "](u)", "---", "é"]
NOISE = st.lists(st.sampled_from(SYNTAX), min_size=1, max_size=12).map("".join)


def structure(text):
    blocks = ORACLE.parse(text)
    return [token.type for block in blocks for token in block.children or [block] if token.type != "text"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_the_model_reads_whole_sentences_and_no_syntax(end):
    assert read_by_model(PAGE.replace("\n", end), MARKDOWN) == [
        "Opening §hours§",
        "The shop",
        "It opens at nine & shuts at §.",
        "Bring a §large bag§ and 2 * 3 coins",
        "See §the map§, § or §",
        "Day",
        "Note",
        "Monday",
        "Tea | coffee",
        "First line",
        "second line§ §",
        "Press §Enter§ for §.",
        "A fine shop",
        "Café au lait.",
    ]


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("---\n\nNo front matter.\n\n---\n", ["No front matter."]),
        ("One\n\n---\nTwo\n---\n", ["One", "Two"]),
        ("+++\ntitle = 'Kept'\n+++\nOne", ["One"]),
        ("> [!NOTE]\n> One", ["One"]),
        ("See [map][] now.\n\n[map]: u", ["See § now."]),
        ("Use <code>a *b* c</code> now.", ["Use § now."]),
        ("Use `:::` or `<b>` now.", ["Use § or § now."]),
        ("> <div\n> class='a'>\n> One</div>", []),
    ],
)
def test_what_only_looks_like_something_else(text, read):
    assert read_by_model(text, MARKDOWN) == read


@settings(max_examples=300)
@given(st.lists(NOISE, max_size=4).map("\n".join))
def test_any_text_is_read_without_loss(text):
    assert rewritten(text, MARKDOWN, None) == text
    assert with_source_structure(text, text) == (text, [])


@settings(max_examples=300)
@given(NOISE.map(str.strip).filter(bool), st.sampled_from(["{}", "# {}", "- {}", "> {}", "| {} |\n| - |"]))
def test_escaped_words_are_only_words(words, place):
    written = place.format(escape(words))
    assert structure(written) == structure(place.format("word"))
    [inline] = [block for block in ORACLE.parse(written) if block.type == "inline"]
    assert "".join(token.content for token in inline.children).split() == words.split()


@pytest.mark.parametrize(
    "words", ["Q&A: 2 * 3 < 7, snake_case (see [1]) in ~5 s - C# costs $5!", "-5 or 3.5"]
)
def test_ordinary_words_need_no_escapes(words):
    assert escape(words) == words


@settings(max_examples=100)
@given(NOISE)
def test_whatever_the_model_writes_the_structure_stays(words):
    source = PAGE.replace("$x * y$", "it").partition("[^1]:")[0]  # The oracle knows neither maths nor notes.
    text, _ = with_source_structure(source, rewritten(source, MARKDOWN, words))
    assert sorted(set(structure(text)) - {"softbreak"}) == sorted(set(structure(source)) - {"softbreak"})
    for kind in ("paragraph_open", "heading_open", "td_open", "list_item_open", "link_open", "em_open"):
        assert structure(text).count(kind) == structure(source).count(kind)


@pytest.mark.parametrize("broken", ["Die _Karte_ndatei [m]", "[m]: Karte", "Hallo![m] _a_", ""])
def test_a_block_that_would_parse_differently_keeps_its_source(broken):
    page = "# {}\n\n{}\n\n{}\n\n[m]: u\n"
    source = page.format("One", "The _map_ file [m]", "Two")
    assert with_source_structure(source, page.format("Eins", broken, "Zwei")) == (
        page.format("Eins", "The _map_ file [m]", "Zwei"),
        [3],
    )


def test_html_gets_no_backslashes():
    source = "<p>Docs | Blog</p>\n"
    assert with_source_structure(source, rewritten(source, MARKDOWN, "A | *B*"))[0] == "<p>A | *B*</p>\n"


@pytest.mark.parametrize(
    "unit", ["*a ", "[a](", "`a", "> a\n", "- a\n", "<b>a", "a|b\n", "~", "{#", "#", "\\[", "é\n\n"]
)
def test_time_is_linear(unit):
    def work(text):
        with_source_structure(text, escape(text))
        MARKDOWN.markup(text)

    assert_linear(work, lambda size: "a|b\n-|-\n" * ("|" in unit) + unit * (size // len(unit)), 1000)
