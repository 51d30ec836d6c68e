"""Text that models mishandle."""

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.options import MAX_CHARACTERS
from blockdraft.text.sentences import split_sentences
from tests.tiny import CORPUS, FAMILIES

SHORT = Options(raw=True, max_new_tokens=6)


def test_text_without_words_passes_through(tiny):
    *passed, decoded = tiny("t5").generator.generate(["", " ", "-", " … ?!", "Hallo"], SHORT)
    assert [(result.text, result.verifier_passes) for result in passed] == [
        ("", 0),
        (" ", 0),
        ("-", 0),
        (" … ?!", 0),
    ]
    assert decoded.verifier_passes > 0


@given(st.lists(st.sampled_from([*'Aa .!?\n\t\r"。🙂\u2028\xa0', "The end. "]), max_size=30).map("".join))
def test_sentences_join_to_their_paragraph(text):
    parts = split_sentences(text, None)
    assert "".join(parts) == text
    assert all(part.isspace() or part == part.strip() for part in parts)


def test_two_sentences_are_split():
    assert split_sentences("The end.  A start.", None) == ["The end.", "  ", "A start."]


def test_each_sentence_is_decoded_alone_with_the_inputs_language_code(tiny):
    generator, options = tiny("marian-multi", max_length=7).generator, Options(raw=True, split_sentences=True)
    first, second = (
        result.text
        for result in generator.generate(
            [">>fra<< The ferry is late.", ">>fra<< Tickets cost more!"], Options(raw=True)
        )
    )
    paragraph = ">>fra<< The ferry is late.  Tickets cost more!\n\n- "
    assert generator.generate(paragraph, options)[0].text == f"{first}  {second}\n\n- "
    assert "".join(chunk.text for chunk in generator.stream(paragraph, options)) == f"{first}  {second}\n\n- "


def test_only_a_translator_warns_of_a_paragraph(tiny):
    paragraph = "The ferry is late. It leaves at 7. The café opens later."
    warned = [
        any(
            "--split-sentences" in warning
            for warning in tiny(family).generator.generate(text, SHORT)[0].warnings
        )
        for family, text in (("marian", paragraph), ("marian", CORPUS[0]), ("bart", paragraph))
    ]
    assert warned == [True, False, False]


@pytest.mark.parametrize("family", FAMILIES)
def test_structural_tokens_are_text(tiny, family):
    model = tiny(family)
    ids = model.generator.tokenizer.encode("The <s>ferry</s> to <pad> the island")
    assert not {model.tokenizer.eos_token_id, model.tokenizer.pad_token_id}.intersection(ids)
    assert ids[-3:] == model.generator.tokenizer.encode("to the island")[-3:]


@pytest.mark.parametrize("family", ["t5", "marian"])
def test_lost_characters_are_named(tiny, family):
    clean, lossy = tiny(family).generator.generate([CORPUS[0], "The {ferry} leaves 🙂"], SHORT)
    assert clean.warnings == []
    assert "lacks '{' '}' '🙂'," in lossy.warnings[0]


def test_a_huge_input_is_refused_before_it_is_tokenised(tiny, monkeypatch):
    generator = tiny("t5").generator
    monkeypatch.setattr(generator.tokenizer, "encode", None)
    assert (
        "limit of 200,000" in generator.generate("a" * (MAX_CHARACTERS + 1), Options(truncate=True))[0].error
    )


@pytest.mark.real
def test_t5_small_keeps_every_sentence_and_reads_tags_as_sentencepiece_does(published):
    generator = Generator.load(published("google-t5/t5-small", task="translation_en_to_de").bundle)
    text = "The shop is shut.  Come back on Monday. Bring 3 forms."
    [whole], [split] = (generator.generate(text, Options(split_sentences=flag)) for flag in (False, True))
    assert "paragraph" in whole.warnings[0]
    assert split.warnings == []
    assert all(part in split.text for part in ("geschlossen.  ", "Montag", "3 Formulare"))
    assert "'{' '}' '🙂'" in generator.generate("Hi {name}, she go home 🙂", Options(raw=True))[0].warnings[0]
    own = sentencepiece.SentencePieceProcessor(hf_hub_download("google-t5/t5-small", "spiece.model"))
    for text in ("Was <s>10</s>, now 5", "a <pad> b</s>"):
        assert generator.tokenizer.encode(text) == own.encode(text)
