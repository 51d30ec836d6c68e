"""With `raw`, whatever a model drops carries a warning, and its ids stay its own."""

import pytest

from blockdraft import Generator, Options
from blockdraft.export import export_bundle
from blockdraft.text.sentences import iso_639_1, split_sentences
from tests.bundle.manifests import as_exported
from tests.servers import running
from tests.tiny import CORPUS, edit_json, save_checkpoint

GERMAN = "Am 3. Oktober kommt der Zug. Er ist rot."  # three sentences by English rules
LOSSES = {
    "Good morning! The meeting starts at nine.": "split.sentences",
    "The hotel was dirty. We will never come back.": "split.sentences",
    "Save your changes.": "has a gap",
    "Austria is small.": "has a gap",
    "Great job! 🎉 See you tomorrow 👋": "output is empty",
}


@pytest.mark.real
def test_t5_small_warns_in_the_library_the_command_and_the_server(cli, published):
    bundle = published("google-t5/t5-small", task="translation_en_to_de").bundle
    lines = cli("generate", bundle, "--raw", *LOSSES).stderr.splitlines()
    with running(bundle) as site:
        *results, clean = site.generator.generate(
            [*LOSSES, "Dr. Smith arrives at 9 a.m. on Monday."], Options(raw=True)
        )
        choices = site.client.completions.create(
            model="bundle", prompt=list(LOSSES), extra_body={"raw": True}
        ).choices
    for index, cause in enumerate(LOSSES.values()):
        printed = [line for line in lines if line.startswith(f"Line {index + 1}:")]
        assert cause.replace(".", "-") in " ".join(results[index].warnings)
        assert cause.replace(".", "-") in " ".join(printed)
        assert cause.replace(".", "_") in " ".join(choices[index].warnings)
    assert clean.warnings == []
    assert results[3].token_ids.count(2) == 1


def only(tiny, family, allowed, **settings):
    """A model that can write only these tokens."""
    tokenizer = tiny(family).tokenizer
    ids = [getattr(tokenizer, f"{name}_token_id") for name in allowed]
    others = [token for token in range(len(tokenizer)) if token not in ids]
    return tiny(family, suppress_tokens=others, **settings).generator


@pytest.mark.parametrize("family", ["t5", "marian"])
def test_an_unknown_token_in_the_output_is_a_gap(tiny, family):
    generator = only(tiny, family, ["unk", "eos"])
    [gap] = generator.generate("Hi", Options(raw=True, min_new_tokens=3, max_new_tokens=3))
    assert gap.token_ids == [tiny(family).tokenizer.unk_token_id] * 3
    assert "has a gap" in gap.warnings[-1]
    assert "bad-word" not in gap.warnings[-1]
    assert "is empty" in generator.generate("Hi", Options(raw=True))[0].warnings[-1]


def test_a_translation_that_is_far_too_short_or_cut_off(tiny):
    def warnings(generator, text, **options):
        return " ".join(generator.generate(text, Options(raw=True, **options))[0].warnings)

    curt = tiny("marian", eos_token_id=tiny("marian").greedy(CORPUS[0], max_new_tokens=4)[3]).generator
    assert "far shorter" in warnings(curt, CORPUS[0])
    limited = tiny("marian", max_length=6).generator
    assert "Raise --max-new-tokens" in warnings(limited, CORPUS[0])
    assert not warnings(limited, CORPUS[0], max_new_tokens=5)


@pytest.mark.parametrize("family", ["t5", "bart", "marian", "m2m100"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_ids_equal_their_unpadded_runs(tiny, family, side):
    model, texts = tiny(family), [text[: 9 + 15 * index] for index, text in enumerate(CORPUS)]
    options = Options(max_new_tokens=8, target_lang="de" if family == "m2m100" else None)
    padded = model.tokenizer(texts, padding=True, padding_side=side, return_tensors="np").input_ids
    assert [result.token_ids for result in model.generator.generate_from_ids(padded, options)] == [
        result.token_ids
        for result in model.generator.generate_from_ids(model.tokenizer(texts).input_ids, options)
    ]


def test_language_codes():
    codes = ["spa_Latn", "es_XX", "es", "arb_Arab", "zho_Hans", "ast_Latn"]
    assert list(map(iso_639_1, codes)) == ["es", "es", "es", "ar", "zh", "ast"]


def test_sentences_are_split_by_the_source_languages_rules(tiny):
    def count(generator, text=GERMAN, **options):
        return len(generator.tasks.from_text(text, Options(split_sentences=True, **options)).decodings)

    def with_origin(**facts):
        return Generator(as_exported(tiny("marian").generator.bundle, "marian", **facts))

    assert count(tiny("marian").generator) == 3
    assert count(tiny("marian").generator, source_lang="de") == 2
    assert count(with_origin(name="Helsinki-NLP/opus-mt-de-en")) == 2
    assert count(with_origin(pair=("deu", None))) == 2
    assert count(tiny("t5").generator, f"translate German to English: {GERMAN}") == 2
    assert count(tiny("nllb").generator, source_lang="deu_Latn", target_lang="eng_Latn") == 2


def test_export_records_a_marian_models_languages(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", "marian")
    edit_json(checkpoint / "tokenizer_config.json", source_lang="deu", target_lang="eng")
    assert str(export_bundle(checkpoint, tmp_path / "bundle").manifest.purpose) == "translation from de to en"


def test_a_long_line_is_split_like_a_short_one_and_odd_spaces_break_nothing():
    sentences = [f"Dr. Smith met {count} friends{' again' * (count % 90)}." for count in range(300)]
    assert split_sentences(" ".join(sentences), "en")[::2] == sentences
    assert "".join(split_sentences(text := " '`«\u0301\tA\xa0.\u0301Aa)11\t🙂A”", "fi")) == text
