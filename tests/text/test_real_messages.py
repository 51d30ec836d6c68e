"""Inputs on which T5 loses text, with no option given. `transformers` is the truth for a clean sentence."""

import re

import pytest

from blockdraft import Options
from tests.drafters import Scripted, accepted_tokens, full_ids
from tests.servers import running

pytestmark = pytest.mark.real

# Each pattern must match the whole translation.
CASES = {
    "I was charged twice. Please refund £25.00 to my card. This is really annoying. 😠": (
        r".*(zweimal|doppelt).*\. .*(£ ?25.00|25.00 ?£).*\. .*ärgerlich\. 😠"
    ),
    "Hi team!\nThe build is broken again. Could someone take a look? Thanks 🙏": (
        r".*Team!\n.*wieder.*\? .*(Dank|dank).* 🙏"
    ),
    "Hello <b>{name}</b>, see https://example.com/orders?id=42 😀": (
        r"Hallo <b>\{name\}</b>, .* https://example\.com/orders\?id=42.* 😀"
    ),
    "Oil is expensive.": r"Öl ist teuer\.",
    "Open the app.": r"Öffnen Sie .*",
    "Doctors in Austria want changes.": r".*Ärzte in Österreich .*",
    "Zoë gave Łukasz ¥3,000.": r"Zoë .* Łukasz .*¥3,000.*",
    "Your password is Zq7~p<3.": r"Ihr .*wort .* Zq7~p<3\.",
    "The flat has 20 m² of space.": r"Die Wohnung .* 20 m².*",
    'She wrote: "It is raining. We are staying at home."': r'Sie .*: "Es regnet\. Wir \w+ zu Hause\."',
    "no no no no no no no": r"(\W*(nein|no)){1,10}\W*",
    "Hello [[name]], welcome back.": r"Hallo \[\[name\]\], .{10,25}",
    "The hotel was dirty.": r"Das Hotel war (schmutzig|dreckig)\.",
    "Stopped working after a month.": r".*Monat.*|Stopped working after a month\.",
    "The lift is broken.": r"Der (Aufzug|Lift) .{5,20}",
    "I can&rsquo;t open the door.": r"Ich kann die Tür nicht öffnen\.",
    "The :attribute field is required.": r"Das .*:attribute.* erforderlich\.",
    "This is [color=red]very bad[/color] news.": r"D.* \[color=red\]sehr schlechte\[/color\] .*",
    "This is <color=red>very bad</color> news.": r"D.* <color=red>sehr schlechte</color> .*",
    r"First line.\nSecond line.": r"Erste .*\.\\nZweite .*",
    "{n, plural, one {# file} other {# files}}": r"\{n, plural, one \{# Datei\} other \{# Dateien\}\}",
    "translate English to French: Good morning. The house is small.": r"Bon.*\. La maison est petite\.",
    "translate English to German: The house is small.": r"Das Haus ist klein\.",
}


@pytest.fixture(scope="module", params=["t5-small", pytest.param("t5-base", marks=pytest.mark.large)])
def model(request, published):
    return published(f"google-t5/{request.param}", task="translation_en_to_de")


@pytest.fixture(scope="module")
def results(model):
    return dict(zip(CASES, model.generator.generate(CASES), strict=True))


@pytest.mark.parametrize("text", CASES)
def test_nothing_is_lost(results, text):
    assert re.fullmatch(CASES[text], results[text].text, re.IGNORECASE if text[0] == "n" else 0)
    assert results[text].warnings == [] or text.startswith(("no no", "Stopped"))


def test_drafting_changes_nothing(model, results):
    texts = list(CASES)[:6]
    for options in (Options(drafter="none"), Options(drafter=Scripted(lambda _: [5, 6, 7]), block_size=3)):
        assert [each.text for each in model.generator.generate(texts, options)] == [
            results[text].text for text in texts
        ]
    drafted = model.generator.generate(texts, Options(drafter="int8", block_size=4))
    assert [each.token_ids for each in drafted] == [results[text].token_ids for text in texts]
    assert accepted_tokens(drafted) > 20


def test_each_clean_sentence_has_the_ids_of_transformers(model):
    sentences = ["The ferry leaves at noon.", "Tickets are sold on board for 12 euros."]
    expected = [model.greedy(f"translate English to German: {each}", max_new_tokens=50) for each in sentences]
    *alone, whole = model.generator.generate([*sentences, " ".join(sentences)])
    assert list(map(full_ids, alone)) == expected
    assert whole.text == " ".join(each.text for each in alone)


def test_a_prefix_starts_the_first_sentence_and_the_last_makes_up_a_minimum(model):
    def translated(**options):
        return model.generator.generate("The ferry is late. The house is small.", Options(**options))[0]

    plain, prefixed, longer = (
        translated(),
        translated(target_prefix="Das Schiff"),
        translated(min_new_tokens=30),
    )
    assert re.fullmatch(r"Das Schiff [\w ]+\. Das Haus ist klein\.", prefixed.text)
    assert translated(min_new_tokens=len(plain.token_ids)).text == plain.text
    assert longer.text.startswith(plain.text[:-1])
    assert len(plain.token_ids) < 30 <= len(longer.token_ids)


@pytest.mark.parametrize("code", ["fr", "FR", "fr-CA", "fra_Latn"])
def test_a_language_chooses_the_task(model, code):
    [result] = model.generator.generate("My sister is here.", Options(target_lang=code))
    assert re.match("Ma s(œ|oe)ur est", result.text)


def test_the_command_and_the_server_choose_alike_and_name_the_languages(cli, model):
    assert (
        cli("generate", model.bundle, "--target-lang=fr", "The house is small.").stdout
        == "La maison est petite.\n"
    )
    assert "Choose from: de, fr, ro" in cli("generate", model.bundle, "--target-lang=fi", "Hi").stderr
    with running(model.bundle, options=Options(target_lang="fr")) as site:
        for fields, word in (
            ({}, "maison"),
            ({"target_lang": "DE"}, "Haus"),
            ({"task": "translation_en_to_ro"}, "Casa"),
        ):
            assert (
                word
                in site.http.post("/v1/completions", json={"prompt": "The house is small."} | fields).text
            )


def test_a_gap_that_no_letter_fills_is_shown(model, monkeypatch):
    monkeypatch.setattr("blockdraft.text.letters._ALPHABETS", {"de": "ü"})
    [result] = model.generator.generate("Oil is expensive.")
    assert (result.text, result.warning_kinds) == ("\ufffdl ist teuer.", ["gap"])


def test_a_text_that_the_model_cannot_read_stands_with_a_warning(model):
    [result] = model.generator.generate("今天下雨。")
    assert (result.text, result.warning_kinds) == ("今天下雨。", ["untranslated"])
