"""A translation is checked and decoded again, and options speak of the whole. The model is scripted."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.text.documents import HTML, Mark, Markup, Reader, escape_markup
from tests.bundle.manifests import as_exported
from tests.calls import results_of, submitted
from tests.scripted import from_table, scripted

SOURCE, RIGHT = "The hotel room was very dirty all week.", "Das Zimmer war die ganze Woche sehr schmutzig."
WRONG = {
    "wrote nothing": " .",
    "repeated itself": "nein nein nein nein nein nein nein nein",
    "far too long": "Die Lage ist sehr gut, die Zimmer sind sauber und das Personal war immer sehr nett.",
    "far too short": "Das Zimmer.",
    "target language": "The staff were friendly and very helpful.",
}
GERMAN = {"It rains.": "Es regnet.", "We stay in.": "Wir bleiben hier.", "Good night.": "Gute Nacht."}


@pytest.fixture(scope="module")
def generator(tiny):
    """Its vocabulary has every byte."""
    with Generator(
        as_exported(tiny("bart").generator.bundle, "bart", purpose="translation:en-de")
    ) as generator:
        yield generator


def translated(generator, text, script, reader=None, **options):
    """Return the result and the sources. A stream must give the same text."""
    with scripted(script) as sources:
        [result] = generator.generate_iter(text, Options(**options), reader=reader)
        read = list(sources)
        if reader is None:
            assert "".join(chunk.text for chunk in generator.stream(text, Options(**options))) == result.text
    return result, read


def test_a_clean_sentence_is_decoded_once_and_stands_as_it_is(generator):
    result, sources = translated(generator, SOURCE, from_table({SOURCE: RIGHT}))
    assert (result.text, result.warnings, sources) == (RIGHT, [], [SOURCE])
    assert result.token_ids[1:] == generator.tokenizer.encode(RIGHT)
    assert result.token_logprobs is None


@pytest.mark.parametrize("wrong", [*WRONG.values(), SOURCE])
def test_a_fault_is_mended_by_a_quotation(generator, wrong):
    result, _ = translated(generator, SOURCE, from_table({SOURCE: wrong}, {SOURCE: RIGHT}))
    assert (result.text, result.warnings, result.finish_reason) == (RIGHT, [], "stop")


@pytest.mark.parametrize("cause", WRONG)
def test_the_source_stands_if_no_attempt_can_be_trusted(generator, cause):
    script = from_table(GERMAN | {SOURCE: WRONG[cause]})
    result, _ = translated(generator, text := f"It rains. {SOURCE}\nGood night.", script)
    assert result.text == f"Es regnet. {SOURCE}\nGute Nacht."
    assert result.warning_kinds == ["untranslated"]
    assert SOURCE in result.warnings[0]
    assert cause in result.warnings[0]
    failed, _ = translated(generator, text, script, strict=True)
    assert (failed.text, failed.finish_reason) == ("", "error")
    assert "--strict" in failed.error
    assert translated(generator, SOURCE, script, raw=True)[0].text == WRONG[cause].strip()


@pytest.mark.parametrize(
    ("quoted", "expected"),
    [
        (RIGHT, RIGHT),
        ("Die Wohnung war sehr schön und so sauber.", "Die Wohnung war sehr schön und sauber."),
        (SOURCE, SOURCE),
    ],
)
def test_a_doubtful_output_needs_a_second_opinion(generator, quoted, expected):
    doubtful = "Die Wohnung war sehr schön und sauber."
    with scripted(
        from_table({SOURCE: doubtful}, {SOURCE: quoted}), lambda text: -1.2 if text == doubtful else -0.2
    ):
        assert generator.generate(SOURCE)[0].text == expected


def test_a_sentence_that_is_always_cut_short_is_translated_by_clauses(generator):
    clauses = {
        "The ferry was late again today,": "Die Fähre kam heute wieder zu spät,",
        "and so we missed the last train.": "und so verpassten wir den letzten Zug.",
    }
    result, _ = translated(generator, text := " ".join(clauses), from_table(clauses | {text: "Die Fähre."}))
    assert (result.text, result.warnings) == (" ".join(clauses.values()), [])


def test_a_changed_amount_is_protected_on_the_next_attempt(generator):
    table = {
        "Please refund £25.00 now.": "Bitte erstatten Sie 25.00€.",
        "Please refund X1 now.": "Bitte erstatten Sie X1.",
    }
    assert (
        translated(generator, "Please refund £25.00 now.", from_table(table))[0].text
        == "Bitte erstatten Sie £25.00."
    )


def test_a_lost_placeholder_leaves_the_source_but_lost_tags_are_placed(generator):
    def script(source):
        return 'Er sagte: "Die Datei ist nun weg."' if '"' in source else "Die Datei ist nun weg."

    result, _ = translated(generator, text := "The file {name} is gone.", script)
    assert (result.text, result.warning_kinds) == (text, ["untranslated"])
    result, _ = translated(generator, "The file is now <b>gone.</b>", script)
    assert (result.text, result.warning_kinds) == ("Die Datei ist<b> nun weg.</b>", ["span"])


def test_the_branches_of_a_plural_are_translated_and_its_sentence_is_read_whole(generator):
    table = {"1 file": "1 Datei", "71 files": "71 Dateien", "We removed X1.": "Wir haben X1 entfernt."}
    plural = "{{n, plural, one {{# {}}} other {{# {}}}}}".format
    for frame, expected in (("{}", "{}"), ("We removed {}.", "Wir haben {} entfernt.")):
        result, _ = translated(generator, frame.format(plural("file", "files")), from_table(table))
        assert (result.text, result.warnings) == (expected.format(plural("Datei", "Dateien")), [])


@pytest.mark.parametrize(
    "reader", [None, HTML, Reader(Markup("xml"), escape=escape_markup)], ids=["prose", "html", "xml"]
)
def test_entities_are_decoded_for_the_model(generator, reader):
    table = {"I can\u2019t find my résumé.": "Ich finde meinen Lebenslauf nicht."}
    result, _ = translated(
        generator, "<p>I can&rsquo;t find my r&eacute;sum&#233;.</p>", from_table(table), reader
    )
    assert result.text == "<p>Ich finde meinen Lebenslauf nicht.</p>"


def test_what_the_model_writes_is_escaped_except_in_cdata(generator):
    script = from_table({"The Q and A starts.": "Das Q&A <beginnt>."})
    text = "<a>The Q and A starts.<![CDATA[The Q and A starts.]]></a>"
    result, _ = translated(generator, text, script, Reader(Markup("xml"), escape=escape_markup))
    assert result.text == "<a>Das Q&amp;A &lt;beginnt&gt;.<![CDATA[Das Q&A <beginnt>.]]></a>"


@given(st.lists(st.sampled_from(["Wort", "ein", "Fähre,", "12", "-"]), min_size=1, max_size=8))
def test_breaks_that_must_stay_do_so_in_order(generator, words):
    text = "One two\n<1>\nthree four\n<2>\nfive six"
    marks = [Mark(at, at + 5, reads_as=" ", must_stay=True) for at in (7, 22)]
    result, _ = translated(generator, text, lambda _: " ".join(words), Reader(lambda _: marks), raw=True)
    first, second = (result.text.index(each) for each in ("\n<1>\n", "\n<2>\n"))
    assert 0 < first < second
    assert result.text.replace("<1>", "").replace("<2>", "").split() == words


@pytest.mark.parametrize(
    ("text", "table", "expected"),
    [
        (
            "今天下雨。我们不出门。",
            {"今天下雨。": "Es regnet.", "我们不出门。": "Wir bleiben."},
            "Es regnet. Wir bleiben.",
        ),
        ("It rains. We stay in.\nGood night.", dict.fromkeys(GERMAN, "下雨。"), "下雨。下雨。\n下雨。"),
    ],
)
def test_sentences_are_spaced_as_the_targets_script_wants(generator, text, table, expected):
    assert translated(generator, text, from_table(table), raw=True, split_sentences=True)[0].text == expected


@pytest.mark.parametrize("raw", [False, True])
def test_a_token_limit_bounds_the_whole(generator, raw):
    def limited(limit):
        text, options = " ".join(GERMAN), {"raw": raw, "split_sentences": True, "max_new_tokens": limit}
        return translated(generator, text, from_table(GERMAN), **options)[0]

    whole = limited(None)
    for limit in range(1, whole.generated_tokens):
        result = limited(limit)
        assert (result.finish_reason, result.generated_tokens) == ("length", limit)
        assert result.token_ids == whole.token_ids[:limit]
        assert whole.text.startswith(result.text)
    assert limited(2).warning_kinds == ["cut"]
    assert (limited(whole.generated_tokens).text, limited(whole.generated_tokens).finish_reason) == (
        whole.text,
        "stop",
    )


def test_a_document_keeps_its_structure_past_the_limit(generator):
    text = "<p>It rains.</p><p>We <i>stay in. Good night.</i></p>"
    table = GERMAN | {"We X1 stay in.": "Wir X1 bleiben.", "We 71 stay in.": "Wir 71 bleiben."}
    result, _ = translated(generator, text, from_table(table), HTML, max_new_tokens=2)
    assert result.text.endswith("</p><p><i> </i></p>")


@pytest.mark.parametrize("search", [{"num_beams": 3}, {"temperature": 1, "seed": 0}], ids=str)
def test_hypotheses_cover_every_sentence(tiny, search):
    options = Options(split_sentences=True, num_hypotheses=3, **search)
    whole, *parts = tiny("t5", max_length=11).generator.generate(
        ["It rains. We go.", "It rains.", "We go."], options
    )
    expected = [
        f"{one.text} {other.text}" for one, other in zip(*(part.hypotheses for part in parts), strict=True)
    ]
    assert [each.text for each in whole.hypotheses] == expected
    assert len({*expected}) == 3


def test_each_part_can_be_turned_off(generator):
    text = "It rains on {day}. Good night."
    assert translated(generator, text, str.upper, protect=False)[1][:2] == [
        "It rains on {day}.",
        "Good night.",
    ]
    assert (
        translated(generator, text, str.upper, split_sentences=False)[1][0] == "It rains on X1. Good night."
    )
    assert translated(generator, text, str.upper, raw=True)[1] == [text]


def test_a_request_in_words_goes_before_every_sentence(tiny):
    request = "Translate this into German, please: "
    _, sources = translated(
        tiny("bart").generator, f"{request}It rains. Good night.", lambda _: "Es ist gut."
    )
    assert sources == [f"{request}It rains.", f"{request}Good night."]


def test_no_cue_ends_between_a_pair_of_tags(generator):
    text = "<i>One two</i>\n<1>\nthree four five"
    marks = [Mark(0, 3, 1, "i"), Mark(10, 14, -1, "i"), Mark(14, 19, reads_as=" ", must_stay=True)]
    script = from_table({"[One two] three four five": "Es [ist eins und zwei und drei] mehr"})
    result, _ = translated(generator, text, script, Reader(lambda _: marks), raw=True)
    assert "<i>ist eins und zwei und drei</i>" in result.text
    assert "\n<1>\n" in result.text


def test_a_sentence_over_the_limit_fails_a_text_but_not_a_document(generator):
    text, script = "It rains.<p>" + "word " * 900 + "end", from_table(GERMAN)
    assert "--truncate" in generator.generate(text)[0].error
    result, _ = translated(generator, text, script, HTML)
    assert (result.text, result.warning_kinds) == (text.replace("It rains", "Es regnet"), ["untranslated"])


def test_closing_fails_an_input_that_needs_another_attempt(tiny):
    generator = Generator(as_exported(tiny("bart").generator.bundle, "bart", purpose="translation:en-de"))
    with scripted(lambda source: " ."), submitted(generator, [SOURCE]) as call:
        generator.runtime.loop.run_alone(lambda: None)  # This waits for the first attempt, which has no word.
        assert [request.error for request in call.requests] == [None]
        generator.close()
        assert [result.error for result in results_of(call)] == ["The Generator was closed."]
