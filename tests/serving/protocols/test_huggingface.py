import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError, HfHubHTTPError

from tests.serving.protocols.conftest import KEY
from tests.serving.protocols.reference import generated
from tests.tiny import CORPUS

TEXT = CORPUS[0]


def client(site, query="", key=KEY):
    return InferenceClient(site.url + query, token=key)


def test_languages_choose_the_task_or_the_models_codes(site, multilingual):
    assert [client(site).translation(TEXT).translation_text] == generated(site, TEXT)
    french = client(site).translation(TEXT, src_lang="en", tgt_lang="fra_Latn").translation_text
    assert [french] == generated(site, TEXT, task="translation_en_to_fr") != generated(site, TEXT)
    german = client(multilingual).translation(TEXT, src_lang="fr_XX", tgt_lang="de").translation_text
    assert [german] == generated(multilingual, TEXT, source_lang="fr_XX", target_lang="de_DE")
    assert InferenceClient(site.url, provider="hf-inference", token=KEY).health_check()


def test_a_summary_is_asked_for_by_task_and_a_translation_is_never_called_one(site):
    expected = generated(site, TEXT, task="summarization")
    assert [client(site, "?task=summarization").summarization(TEXT).summary_text] == expected
    summary = client(site).summarization(TEXT, generate_parameters={"task": "summarization"})
    assert [summary.summary_text] == expected
    assert "translation_text" not in summary
    assert client(site).summarization(TEXT).summary_text is None
    [either] = site.http.post("/", json={"inputs": TEXT, "parameters": {"prefix": "fix: "}}).json()
    assert either["summary_text"] == either["translation_text"]


@pytest.mark.parametrize(
    ("parameters", "options"),
    [
        ({"max_length": 6, "use_cache": True}, {"max_new_tokens": 5}),
        ({"max_length": 6, "max_new_tokens": 3}, {"max_new_tokens": 3}),
        ({"num_beams": 3, "no_repeat_ngram_size": 1}, {"num_beams": 3, "no_repeat_ngram_size": 1}),
        ({"do_sample": True, "seed": 1}, {"temperature": 1, "seed": 1}),
        ({"do_sample": True, "temperature": 3, "seed": 1}, {"temperature": 3, "seed": 1}),
        ({"temperature": 3, "top_k": 9}, {}),
    ],
)
def test_parameters_mean_what_they_do_in_transformers_nested_or_flat(site, parameters, options):
    nested = client(site).translation(TEXT, generate_parameters=parameters)
    body = {"inputs": TEXT, "parameters": parameters, "options": {"wait_for_model": True}}
    [flat] = site.http.post("/", json=body).json()
    assert [nested.translation_text] == [flat["translation_text"]] == generated(site, TEXT, **options)
    assert ("Set `do_sample`" in str(flat)) == (not options)


def test_a_list_of_inputs_has_a_list_of_sequences_for_each(site):
    def texts(**parameters):
        return site.http.post("/", json={"inputs": CORPUS[:2], "parameters": parameters}).json()

    assert [each["translation_text"] for each in texts()] == generated(site, CORPUS[:2])
    beams = [[each["translation_text"] for each in run] for run in texts(num_beams=3, num_return_sequences=2)]
    assert beams == [generated(site, text, num_beams=3, num_hypotheses=2) for text in CORPUS[:2]]


def test_a_long_input_needs_truncation(site):
    with pytest.raises(BadRequestError, match="cut it with `truncation`"):
        client(site).translation("word " * 600, truncation="do_not_truncate")
    assert "truncated" in client(site).translation("word " * 600, truncation="longest_first").warnings[0]


@pytest.mark.parametrize(
    "parameters",
    [
        {"tgt_lang": "ja"},
        {"src_lang": "en"},
        {"tgt_lang": "de", "task": "summarization"},
        {"truncation": "only_second"},
        {"clean_up_tokenization_spaces": False},
        {"max_length": 99999},
        {"min_length": 9, "max_new_tokens": 3},
        {"num_return_sequences": 200},
        {"return_full_text": True},
        {"num_beam_groups": 2},
        {"logprobs": 1},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(site, parameters):
    with pytest.raises(BadRequestError, match=f"[`.]{next(iter(parameters))}`"):
        client(site).translation(TEXT, generate_parameters=parameters)


def test_the_client_shows_other_errors(site):
    with pytest.raises(HfHubHTTPError, match="Bearer KEY"):
        client(site, key="wrong").translation(TEXT)
    with pytest.raises(HfHubHTTPError, match=r"\nNot Found. Use POST /\."):
        client(site, "/pipeline/t5").translation(TEXT)
