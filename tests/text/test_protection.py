"""Protected spans come through unchanged, once each and properly nested, whatever the model writes."""

import re
from collections import Counter
from xml.dom import minidom

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Options
from blockdraft.text.documents import Segment, find_marks, read_document
from blockdraft.text.protection import prompts
from blockdraft.text.sentences import split_sentences
from blockdraft.text.stand_ins import Masked
from blockdraft.text.streaming import Span

SPANS = [
    *(
        "%d",
        "%1$s",
        "%(name)s",
        "%-5.2f",
        "%@",
        "%%",
        "%USER%",
        "{0}",
        "{}",
        "{name}",
        "{{ user.id }}",
        "${HOME}",
    ),
    *("%{name}", "{n, number, {a} b}", "&amp;", "&#39;", "&#x1F600;", "<br/>"),
    *('<img alt="a > b" src="x.png"/>', "<!-- a note -->", "<code>make test</code>", "www.example.org/a_(b)"),
    *("https://example.com/a?b=1&lang=en", "example.com/docs", "first.last+tag@example.co.uk"),
    *(":attribute", "$customer", "[[name]]", "![map](images/logo.png)", "`make all`", "\\N", "@ann", "#news"),
    *("user_id", "--force", "/usr/bin", "C:\\new\\a.txt", "report.pdf"),
    *("🎉", "👍🏽", "👩‍👩‍👧", "🇩🇪", "1️⃣", "❤️"),
]
WORDS = ["the", "ferry", "leaves", "at", "71", "X1", "(cash)", "now.", "Tickets"]

XML_SAFE = [span for span in SPANS if "&lang" not in span]
marked_up = st.recursive(
    st.sampled_from(XML_SAFE) | st.sampled_from(WORDS),
    lambda inner: st.builds(
        lambda tag, parts: f"<{tag}>{' '.join(parts)}</{tag}>" if tag else " ".join(parts),
        st.sampled_from(["", "b", "i", "a", "p"]),
        st.lists(inner, min_size=1, max_size=4),
    ),
    max_leaves=10,
)


def spans_of(text):
    return [text[mark.start : mark.end] for mark in find_marks(text)]


def marked(text):
    return Segment(text, find_marks(text))


def assert_kept(source, output):
    """Check by counting and with an XML parser, rather than by the code under test."""
    for span in {*SPANS, *re.findall(r"</?\w>", source)} - {"%%"}:
        assert output.count(span) == source.count(span) or span not in source
    minidom.parseString(f"<all>{re.sub(r'&(?!amp;|#)', '', output)}</all>")


def restored(masked, output):
    return "".join(span.text for span in masked.restored([Span(output, True)]))


@pytest.fixture
def tokenizer(tiny):
    return tiny("bart").generator.tokenizer


@pytest.mark.parametrize("span", SPANS)
def test_each_kind_of_span_is_found_whole(span):
    assert spans_of(f"Take {span}, or ({span}). See {span}.") == [span] * 3


@pytest.mark.parametrize(
    "text",
    [
        "Up 50% since May, or 100%free",
        "a < b and c > d",
        "R&D; AT&T",
        "It ends.Come",
        "$5 #1",
        "at 5:30: go",
        "and/or/not",
        "[sic]",
    ],
)
def test_ordinary_text_has_none(text):
    assert spans_of(text) == []


def test_the_sentence_is_translated_whole_and_spans_follow_their_words(tokenizer):
    masked = Masked(
        marked('Give {name} the <a href="/x">new key</a> &amp; %d <b>cards</b> for %spx.'), tokenizer
    )
    assert masked.text == "Give X1 the [new key] & 71 (cards) for X2 px."
    output = "71 (Karten) & den [neuen Schlüssel] für X2 px an X1."
    assert (
        restored(masked, output)
        == '%d <b>Karten</b> &amp; den <a href="/x">neuen Schlüssel</a> für %spx an {name}.'
    )
    assert masked.warnings(output) == []
    assert "changed places" in masked.warnings("X2 px: 71 (Karten) & [Schlüssel] X1")[0].message


@pytest.mark.parametrize("output", ["", "X1 X1 [a] (b)", "[a (b] c) X1", "]a[ (b) X1", "nichts davon"])
def test_the_fallback_warns(tokenizer, output):
    masked = Masked(marked(source := "See <b>one</b> and <i>two</i> for {name} now"), tokenizer)
    assert_kept(source, restored(masked, output))
    assert "placed by their position" in masked.warnings(output)[0].message


@given(marked_up, st.booleans(), st.data())
def test_any_output_is_restored_with_every_span(tiny, source, numbers, data):
    masked = Masked(marked(source), tiny("bart").generator.tokenizer, numbers=numbers)
    assert restored(masked, masked.text) == source
    assert masked.faults(masked.text) == 0
    output = data.draw(st.lists(st.sampled_from([*sorted(masked.stand_ins), "Wort", "9"]), max_size=12))
    assert_kept(source, restored(masked, " ".join(output)))


@given(marked_up, st.booleans())
def test_no_span_is_cut(source, splits):
    split = (lambda text: split_sentences(text, "en")) if splits else None
    parts = read_document(source, protect=True, split=split)
    pieces = [part if isinstance(part, str) else part.text for part in parts]
    assert Counter(span for piece in pieces for span in spans_of(piece)) == Counter(spans_of(source))


def test_the_search_bans_a_repeat_and_favours_what_is_due(tiny, tokenizer):
    context = tiny("bart").generator.tasks._context(Options(protect=True))
    (plain, first), (numbered, second) = prompts(context, marked("Pay {fee} now"))
    assert (plain.text, first.guide, numbered.text) == ("Pay X1 now", None, "Pay 71 now")
    assert max(bias for _, bias in second.guide([2])) == 0
    *_, (_, last) = prompts(context, marked("Pay <b>the fee</b> now"), forces_spans=True)
    [opening], [closing] = map(tokenizer.encode, "[]")
    before, inside = dict(last.guide([2])), dict(last.guide([2, opening]))
    assert before[opening] > 0 > before[closing]
    assert inside[closing] > 0 > inside[opening]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    "search",
    [{}, {"num_beams": 2, "num_hypotheses": 2}, {"temperature": 1, "seed": 0}, {"split_sentences": True}],
    ids=str,
)
def test_a_model_that_copies_nothing_loses_no_span(tiny, search):
    generator, options = tiny("t5", max_length=11).generator, Options(protect=True, **search)
    sources = ["Hello {name}, pay %d at <b>the gate. Go</b> now 🎉", "The ferry leaves.", "{name}"]
    results = generator.generate(sources, options)
    for source, result in zip(sources, results, strict=True):
        for each in result.hypotheses or [result]:
            assert_kept(source, each.text)
        assert "".join(chunk.text for chunk in generator.stream(source, options)) == result.text
    assert any("placed by their position" in warning for warning in results[0].warnings)
    assert results[0].verifier_passes > results[1].verifier_passes
    assert results[1].text == generator.generate(sources[1], Options(**search))[0].text


def test_without_the_flag_a_lost_span_is_named(tiny):
    plain = tiny("t5")
    generator = tiny("t5", eos_token_id=list(range(1, len(plain.tokenizer)))).generator
    [result] = generator.generate("Hello {name}, see https://example.com/?lang=en now.")
    assert "lost or changed '{name}', 'https://example.com/?lang=en'. Use --protect" in result.warnings[-1]
    [summary] = generator.generate("summarize: Hello {name}.")
    assert not any("--protect" in warning for warning in summary.warnings)


def test_splitting_for_a_summariser_gives_a_warning(tiny):
    options = Options(prefix="summarize: ", split_sentences=True)
    two, one = tiny("t5", max_length=11).generator.generate(
        ["The ferry leaves. Tickets cost cash.", "The ferry leaves."], options
    )
    assert "summarise each sentence" in " ".join(two.warnings)
    assert "summarise each sentence" not in " ".join(one.warnings)
