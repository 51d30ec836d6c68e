"""Where a document is cut, and which of it the model never sees. No model is involved."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft.text.documents import Markup, Reader, Segment, read_document
from blockdraft.text.documents.tags import find_tags
from blockdraft.text.sentences import split_sentences
from blockdraft.text.splicing import spliced
from blockdraft.text.stand_ins import Masked
from blockdraft.text.streaming import Span

TEXT, HTML, XML = Markup(), Markup("html"), Markup("xml")
FRAGMENTS = [
    *"a \n\r<>\"'/=&{}[]\0é🙂",
    *(
        "One. ",
        "Two words",
        "%s",
        "&amp;",
        "&#",
        "&eacute;",
        "&#10;",
        "www.a.org",
        "<p>",
        "</p>",
        "<b>",
        "</b>",
        "<k>",
        "</k>",
    ),
    *("<br>", "<k/>", "<a b=", "</", "<0>", "<script>", "</script>", "<title>", "<code>", "</code>"),
    *("<!--", "-->", "<!", "<![", "<![CDATA[", "]]>", "<?", "?>", "<!DOCTYPE a [", "]>"),
]
documents = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
dialects = st.sampled_from(["text", "html", "xml"])
markups = st.builds(Markup, dialects, st.booleans(), ignore_tags=st.just(frozenset("k")))
readers = st.none() | st.builds(Reader, markups, st.sampled_from(["guess", "split", "join"]))


def english(text):
    return split_sentences(text, "en")


def shown(text, markup, **reader):
    """The segments, with bars around each protected span."""
    found = []
    for part in read_document(text, protect=True, split=english, reader=Reader(markup, **reader)):
        if isinstance(part, Segment):
            cuts = [at for mark in part.marks for at in (mark.start, mark.end)]
            found.append("|".join(part.text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)))
    return found


@pytest.mark.parametrize(
    ("markup", "text", "segments"),
    [
        (HTML, "<H1>Title</H1><p>A <b>big</b> dog<br>barks</p>", ["Title", "A |<b>|big|</b>| dog", "barks"]),
        (TEXT, "<p>Street<br>and town</p>Thanks.<br>Bye", ["Street|<br>|and town", "Thanks.", "Bye"]),
        (HTML, "<button>Save</button><x-y>Go back</x-y>", ["Save", "Go back"]),
        (HTML, "Or <p><button>Save</button><button>Quit</button></p>", ["Or", "Save", "Quit"]),
        (HTML, "Read the <label>terms</label> now", ["Read the |<label>|terms|</label>| now"]),
        (HTML, 'It was sent to <x id="1"/>', ['It was sent to |<x id="1"/>|']),
        (XML, "<a>One is here.<x/>Two is not.</a>", ["One is here.", "Two is not."]),
        (XML, "One is here.<br>Two is not.", ["One is here.", "Two is not."]),
        (TEXT, "Click <link>this page</link> now", ["Click |<link>|this page|</link>| now"]),
        (XML, "Click <link>this page</link> now", ["Click |<link>|this page|</link>| now"]),
        (XML, "<a><title>One</title> <é>Use <i>it</i> up</é></a>", ["One", "Use |<i>|it|</i>| up"]),
        (XML, "<a><![CDATA[One]]><![CDATA[<p>Two</p>]]></a>", ["One", "Two"]),
        (Markup("html", non_splitting_tags=frozenset("p")), "A <p>big</p> dog", ["A |<p>|big|</p>| dog"]),
        (
            Markup("xml", non_splitting_tags=frozenset("T")),
            "<a><T>A </T><T>b</T></a>",
            ["|<T>|A |</T>||<T>|b|</T>|"],
        ),
        (Markup("xml", False, splitting_tags=frozenset("t")), "<t><i>A </i>b</t>C", ["|<i>|A |</i>|b", "C"]),
        (Markup("xml", False), "<a>A </a><b>b</b>", ["|<a>|A |</a>||<b>|b|</b>|"]),
    ],
)
def test_structure_ends_a_sentence_and_inline_tags_do_not(markup, text, segments):
    assert shown(text, markup) == segments


@pytest.mark.parametrize(
    ("markup", "text", "segments"),
    [
        (HTML, '<!doctype html><style>p { a: b }</style><p title="a > b">One</p>', ["One"]),
        (HTML, '<p onclick="if (a < b) go()" title="<b>Tip</b>">One</p>', ["One"]),
        (HTML, '<SCRIPT>if (a<b) write("<script><!--")</SCRIPT>One<pre>two</pre>', ["One"]),
        (HTML, 'Ask <i translate="no">Al <i>B</i> C</i>', ['Ask |<i translate="no">Al <i>B</i> C</i>|']),
        (HTML, '<p class="a notranslate">One</p><input translate=no><p>a < b</p>', ["a < b"]),
        (HTML, "<![if !IE]><p>One <!-- <b> --> two</p><![endif]>", ["One |<!-- <b> -->| two"]),
        (XML, '<!DOCTYPE book [<!ENTITY a "<b>c</b> d">]><book>One</book>', ["One"]),
        (XML, '<?check when="size > 3 or more"?><script>One</script>', ["One"]),
        (
            Markup("xml", ignore_tags=frozenset("k")),
            "<a><k>One</k><t>Use <k>it</k></t></a>",
            ["Use |<k>it</k>|"],
        ),
        (
            TEXT,
            "Run <code>a<b</code> or {n, one {<b>#</b>}}",
            ["Run |<code>a<b</code>| or |{n, one {<b>#</b>}}|"],
        ),
    ],
)
def test_what_is_not_prose_is_kept_whole(markup, text, segments):
    assert shown(text, markup) == segments


@pytest.mark.parametrize(
    ("markup", "text", "segments"),
    [
        (HTML, '<p>One</p><p class="a>Two</p><p>Three', ["One", "Two", "Three"]),
        (HTML, "<p>One <b", ["One <b"]),
        (XML, "<p>One <!-- two</p><p>Three", ["One"]),
        (TEXT, "<!--<p>One", ["One"]),
        (HTML, "</i></p>One<![what]><p>Two", ["One", "Two"]),
        (HTML, f'<p title="&#{"1" * 5000};">One<script>go(<p>two', ["One"]),
        (TEXT, "If x<y then <b>stop</b> it", ["If x<y then |<b>|stop|</b>| it"]),
        (TEXT, "Add a <code> tag <i>here</i> too", ["Add a |<code>| tag |<i>|here|</i>| too"]),
        (TEXT, "Ask Al <al@example.com> if <5 or >9", ["Ask Al <|al@example.com|> if <5 or >9"]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_malformed_markup_is_read_as_far_as_it_can_be(markup, text, segments):
    assert shown(text, markup) == segments


def test_a_line_break_ends_a_sentence_only_on_request_and_never_in_a_tag():
    text = "The ferry to <a\nhref='x'>the</a>\r\nisland leaves."
    assert shown(text, HTML) == ["The ferry to |<a\nhref='x'>|the|</a>|\r\nisland leaves."]
    assert shown(text, HTML, line_breaks="split") == [
        "The ferry to |<a\nhref='x'>|the|</a>|",
        "island leaves.",
    ]


def test_what_lies_between_sentences_is_not_decoded():
    text = "<p>🚀 <b>Go</b> now! 🎉 See example.com/a.B for more.</p>\n<p>{name}</p><i>One. Two.</i>"
    assert shown(text, TEXT) == ["|<b>|Go|</b>| now!", "See |example.com/a.B| for more.", "One.", "Two."]


@pytest.mark.parametrize(
    ("text", "segments"),
    [
        ("cant find the remote 📺 did you hide it?", ["cant find the remote", "did you hide it?"]),
        ("miss you 🥺 and the dog", ["miss you", "and the dog"]),
        ("I ❤️ Paris", ["I |❤️| Paris"]),
        ("Order pizza 🍕 for two", ["Order pizza |🍕| for two"]),
        (r"We went\Nhome\NThen we ate", [r"We went|\N|home", "Then we ate"]),
    ],
)
def test_an_emoji_ends_a_sentence_unless_a_word_ties_it_in(text, segments):
    assert shown(text, None) == segments


def test_without_protection_tags_are_text():
    parts = read_document(
        " <p>{a}</p>\n2.\nGo", protect=False, split=None, reader=Reader(line_breaks="split")
    )
    assert [part for part in parts if isinstance(part, Segment)] == [
        Segment("<p>{a}</p>", [], []),
        Segment("Go", [], []),
    ]


def test_blocks_are_split_only_when_they_are_asked_for():
    seen = []
    parts = read_document("One<p>Two<p>Three", protect=True, split=lambda text: seen.append(text) or [text])
    assert next(parts).text == "One"
    assert seen == ["One"]


@settings(max_examples=400)
@given(documents, dialects)
def test_a_tag_is_found_at_its_own_offsets(text, dialect):
    end = 0
    for tag in find_tags(text, dialect):
        assert tag.start >= end
        assert text.startswith(("<", "]]>"), tag.start)
        assert text.endswith((">", "<![CDATA["), 0, end := tag.end) or text.startswith("<!--", tag.start)


@settings(max_examples=400)
@given(documents, readers, st.booleans(), st.sampled_from([None, english]))
def test_the_parts_join_to_the_text(text, reader, protect, split):
    parts = list(read_document(text, protect=protect, split=split, reader=reader))
    assert "".join(part if isinstance(part, str) else part.source() for part in parts) == text
    for segment in (part for part in parts if isinstance(part, Segment)):
        assert segment.text == segment.text.strip()
        offsets = [0, *(at for mark in segment.marks for at in (mark.start, mark.end)), len(segment.text)]
        assert offsets == sorted(offsets)


@settings(max_examples=400)
@given(documents, readers, st.booleans())
def test_a_model_that_copies_gives_back_any_document(tiny, text, reader, numbers):
    def copied(segment):
        masked = Masked(segment, tiny("bart").generator.tokenizer, numbers=numbers)
        return "".join(span.text for span in spliced(masked, [Span(masked.text, True)]))

    parts = read_document(text, protect=True, split=english, reader=reader)
    assert "".join(part if isinstance(part, str) else copied(part) for part in parts) == text
