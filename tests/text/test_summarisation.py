"""A summariser reads its source whole, or in parts if it must, and leaves out what it likes."""

import pytest

from blockdraft import Generator, Options
from tests.bundle.manifests import as_exported
from tests.scripted import scripted
from tests.tiny import POSITIONS


@pytest.fixture(scope="module")
def generator(tiny):
    with Generator(
        as_exported(tiny("bart", max_length=40).generator.bundle, "bart", purpose="summarisation")
    ) as generator:
        yield generator


@pytest.mark.parametrize("joint", [". ", " ", ""], ids=["sentences", "words", "one word"])
def test_every_word_of_a_long_source_is_read_and_the_summaries_are_read_again(generator, joint):
    text = joint.join(f"Item{number}" for number in range(1500))
    with scripted(lambda source: f"Summary of a part with {len(source)}.") as sources:
        [result] = generator.generate(text)
    parts = [source for source in sources if "Summary" not in source]
    assert "".join(parts).replace(" ", "") == text.replace(" ", "")
    assert all(len(generator.tokenizer.encode(source)) <= POSITIONS - 2 for source in sources)
    assert len(sources) > len(parts) + 1
    assert result.text == f"Summary of a part with {len(sources[-1])}."
    assert result.warning_kinds == ["parts"]
    assert f"in {len(parts)} parts" in result.warnings[0]


def test_truncate_and_raw_stay_as_they_are_and_a_stream_gives_only_the_last_summary(generator):
    text = "The ferry leaves at noon. " * 60
    assert generator.generate(text, Options(truncate=True))[0].warning_kinds[0] == "truncated"
    assert "--truncate" in generator.generate(text, Options(raw=True))[0].error
    [result] = generator.generate(text, options := Options(max_new_tokens=5))
    assert result.generated_tokens <= 5 < result.verifier_passes
    assert "".join(chunk.text for chunk in generator.stream(text, options)) == result.text


def test_a_short_source_is_neither_split_nor_protected(generator):
    with scripted(lambda _: "A ferry.") as sources:
        [result] = generator.generate(text := "It left 🎉 See https://example.com. <p>Go on.</p>")
    assert (sources, result.text, result.warnings) == ([text], "A ferry.", [])


def test_a_protected_span_that_a_summary_leaves_out_stays_out(generator):
    with scripted(lambda _: "Write to X2.") as sources:
        [result] = generator.generate(
            "See https://example.com. Write to ann@example.com. 🎉", Options(protect=True)
        )
    assert (len(sources), result.text, result.warnings) == (1, "Write to ann@example.com.", [])


@pytest.mark.real
@pytest.mark.large
def test_bart_summarises_both_ends_of_a_long_article(published):
    first = (
        "A fire destroyed the old library of Kelmouth on Monday, and the mayor promised to build it again. "
    )
    last = "Scientists at Tromsø University have found a new species of glowing jellyfish near Svalbard. "
    text = first + "The library had stood for two centuries. " * 90 + last * 35
    [result] = published("facebook/bart-large-cnn").generator.generate(text)
    assert result.warning_kinds == ["parts"]
    assert "library" in result.text
    assert "jellyfish" in result.text
