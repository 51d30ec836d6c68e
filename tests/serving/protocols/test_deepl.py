from functools import partial

import deepl
import pytest

from tests.serving.protocols.conftest import KEY
from tests.serving.protocols.reference import generated
from tests.tiny import CORPUS

HEADERS = {"Authorization": f"DeepL-Auth-Key {KEY}"}
FIRST, SECOND = "The ferry leaves.", "Trains run late."


def client(site, key=KEY):
    return deepl.DeepLClient(key, server_url=site.url)


def translate(site, text, target_lang="DE", **settings):
    return client(site).translate_text(text, target_lang=target_lang, **settings)


def test_several_texts_are_translated_in_order_and_billed(site):
    texts, before = [CORPUS[0], "", CORPUS[1], " 🙂 "], client(site).get_usage().character.count
    idle = {"formality": "prefer_less", "preserve_formatting": True, "model_type": "latency_optimized"}
    results = translate(site, texts, **idle)
    assert [result.text for result in results] == generated(site, texts)
    assert [result.billed_characters for result in results] == list(map(len, texts))
    assert {each.detected_source_lang for each in results} == {"EN"}
    assert {each.model_type_used for each in results} == {"latency_optimized"}
    usage = client(site).get_usage()
    assert usage.character.count - before == len("".join(texts))
    assert not usage.any_limit_reached


def test_a_form_may_repeat_text(site):
    form = {"text": ["Größe & 1+1", "12"], "target_lang": "de", "source_lang": "", "auth_key": KEY}
    form |= {"split_sentences": "0", "preserve_formatting": "1", "num_beams": "2"}
    expected = generated(site, form["text"], num_beams=2)
    for place in ("data", "params"):
        translations = site.http.post("/v2/translate", headers=HEADERS, **{place: form}).json()[
            "translations"
        ]
        assert [each["text"] for each in translations] == expected
        assert "billed_characters" not in translations[0]


def test_the_target_language_chooses_the_task(site):
    french = translate(site, FIRST, "FR", source_lang="EN").text
    assert [french] == generated(site, FIRST, task="translation_en_to_fr") != generated(site, FIRST)
    assert [(each.code, each.name) for each in client(site).get_source_languages()] == [("EN", "English")]
    assert [each.code for each in client(site).get_target_languages()] == ["DE", "FR"]
    listed = site.http.get("/v2/languages?type=target", headers=HEADERS).json()
    assert listed[0] == {"language": "DE", "name": "German", "supports_formality": False}


def test_codes_are_mapped_to_a_multilingual_models_own(multilingual):
    result = translate(multilingual, FIRST, "PT-BR", source_lang="DE")
    assert [result.text] == generated(multilingual, FIRST, source_lang="de_DE", target_lang="pt_XX")
    assert result.detected_source_lang == "DE"
    targets = [each.code for each in client(multilingual).get_target_languages()]
    assert {"EN-US", "PT-BR", "ZH"} <= set(targets)
    assert {translate(multilingual, "-", code).detected_source_lang for code in targets} == {"EN"}


def test_sentences_are_split_as_asked(site):
    first, second, start, end = generated(site, [FIRST, SECOND, "The ferry to the", "island leaves."])
    wrapped = "The ferry to the\r\nisland leaves."
    assert translate(site, f" {FIRST}  {SECOND}\n").text == f" {first}  {second}\n"
    assert translate(site, wrapped).text == f"{start}\r\n{end}"
    unwrapped = translate(site, wrapped, split_sentences="nonewlines")
    assert [unwrapped.text] == generated(site, " ".join(wrapped.split()))
    whole = translate(site, f"{FIRST} {SECOND}", split_sentences=deepl.SplitSentences.OFF)
    assert [whole.text] == generated(site, f"{FIRST} {SECOND}")


def test_tags_are_protected_and_ignored_elements_kept(site):
    inline = "The <b>ferry</b> leaves."
    first, second = generated(site, [inline, SECOND], protect=True)
    page = '<ul>\n<li class="a">{}</li><li>{}</li>\n</ul><script>go()</script>'
    assert translate(site, page.format(inline, SECOND), tag_handling="html").text == page.format(
        first, second
    )
    assert "<b>" in first
    kept = translate(site, "Open <k>the <i>ferry</i></k> now.", tag_handling="xml", ignore_tags="k,x").text
    assert kept.count("<k>the <i>ferry</i></k>") == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"formality": "more"}, "`formality`.*prefer_more"),
        ({"glossary": "abc", "source_lang": "EN"}, "`glossary_id`"),
        ({"custom_instructions": ["Rhyme."]}, "`custom_instructions`"),
        ({"model_type": "quality_optimized"}, "`model_type`"),
        ({"target_lang": "JA"}, "`target_lang` 'JA'. Choose from: de, fr"),
        ({"source_lang": "FR"}, "`source_lang` 'FR'. Choose from: en"),
        ({"tag_handling": "markdown"}, "tag_handling"),
        ({"extra_body_parameters": {"stream": True}}, "`stream`"),
        ({"extra_body_parameters": {"colour": "red"}}, "`colour`"),
        ({"text": ["One.\nTwo.", "word " * 600]}, "Input 1: The source has"),
        ({"text": "The end. " * 11}, "`text` has more than 10 inputs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(site, settings, cause):
    with pytest.raises(deepl.DeepLException, match=f"Bad request, message: .*{cause}"):
        translate(site, **{"text": FIRST} | settings)


def test_weblates_calls_get_what_it_reads(site):
    """These are the calls of Weblate 2026.10, in its order, for a string with a placeholder."""

    def listed(resource):
        return site.http.get("/v3/languages", params={"resource": resource}, headers=HEADERS).json()

    languages = listed("translate_text")
    assert [each["lang"] for each in languages if each["usable_as_source"]] == ["en"]
    assert [each["lang"] for each in languages if each["usable_as_target"]] == ["de", "fr"]
    assert languages[0].keys() == {
        "lang",
        "name",
        "usable_as_source",
        "usable_as_target",
        "status",
        "features",
    }
    assert not any("formality" in each["features"] for each in languages)
    assert listed("glossary") == listed("write") == []
    pairs = site.http.get("/v2/glossary-language-pairs", headers=HEADERS)  # Weblate 5 asks this instead.
    assert pairs.json() == {"supported_languages": []}
    fields = {
        "text": ['Hello <x id="6"></x> &amp; friends', "test"],
        "source_lang": "EN",
        "target_lang": "DE",
        "formality": "prefer_more",
        "tag_handling": "xml",
        "ignore_tags": ["x"],
        "model_type": "prefer_quality_optimized",
    }
    plain, told = (
        site.http.post("/v2/translate", json=fields | more, headers=HEADERS).json()["translations"]
        for more in ({}, {"context": "A greeting."})
    )
    assert [each["text"] for each in told] == [each["text"] for each in plain]
    assert '<x id="6"></x>' in told[0]["text"]
    assert all("`context` had no effect" in each["warnings"][0] for each in told)


def test_the_lists_of_version_3_need_the_key_and_a_resource(multilingual):
    get = partial(multilingual.http.get, headers=HEADERS)
    assert get("/v3/languages").status_code == get("/v3/languages?resource=x").status_code == 400
    assert multilingual.http.get("/v3/languages?resource=translate_text").status_code == 403
    assert [each["name"] for each in get("/v3/languages/resources").json()] == ["translate_text"]
    listed = get("/v3/languages?resource=translate_text").json()
    uses = {each["lang"]: (each["usable_as_source"], each["usable_as_target"]) for each in listed}
    assert [uses[code] for code in ("de", "en", "en-GB")] == [(True, True), (True, True), (False, True)]


@pytest.mark.parametrize("place", ["json", "data"])
@pytest.mark.parametrize("field", ["bad_word", "stop", "target_prefix", "ignore_tags", "context", "user"])
def test_text_that_spells_a_number_stays_text(site, place, field):
    fields = {"text": FIRST, "target_lang": "DE", field: "12"}
    assert site.http.post("/v2/translate", headers=HEADERS, **{place: fields}).status_code == 200


def test_a_form_may_repeat_a_ban(site):
    words = [generated(site, FIRST)[0].split()[0], "12"]
    form = {"text": FIRST, "target_lang": "DE", "bad_word": words}
    [translation] = site.http.post("/v2/translate", headers=HEADERS, data=form).json()["translations"]
    assert [translation["text"]] == generated(site, FIRST, bad_word=words) != generated(site, FIRST)


def test_texts_in_the_query_and_in_the_form_are_all_translated(site):
    form = {"text": "Good morning.", "target_lang": "DE"}
    answer = site.http.post("/v2/translate", headers=HEADERS, params={"text": FIRST}, data=form).json()
    expected = generated(site, FIRST) + generated(site, form["text"])
    assert [translation["text"] for translation in answer["translations"]] == expected


def test_other_errors_have_deepls_form(site):
    wrong = client(site, "wrong")
    for call in (
        wrong.get_usage,
        wrong.get_source_languages,
        lambda: wrong.translate_text("a", target_lang="DE"),
    ):
        with pytest.raises(deepl.AuthorizationException, match="DeepL-Auth-Key KEY"):
            call()
    with pytest.raises(deepl.DeepLException, match="Use POST /v2/translate"):
        client(site).list_multilingual_glossaries()
    for status, path, body in (
        (400, "/v2/languages", {"data": {"type": "all"}}),
        (400, "/v2/translate", {"content": b"text=%FF&target_lang=DE"}),
        (415, "/v2/translate", {"files": {"text": b"Hello."}}),
    ):
        response = site.http.post(path, headers=HEADERS, **body)
        assert response.status_code == status
        assert list(response.json()) == ["message"]
