"""OpenAI's fields for sampling, several choices and log-probabilities, and ours for beams."""

import openai
import pytest

from blockdraft import Options
from blockdraft.serving.protocol import to_request
from tests.servers import eventually, running
from tests.serving.test_serving import complete
from tests.tiny import CORPUS

BEAMS = {"num_beams": 3, "length_penalty": 0.5}
SAMPLING = {"temperature": 1, "top_k": 5}


@pytest.fixture(scope="module")
def site(tiny):
    with running(tiny("t5", max_length=14).bundle, max_inputs=10) as site:
        yield site


def hypotheses(site, **options):
    results = site.generator.generate(CORPUS[:2], Options(**options))
    return [each for result in results for each in result.hypotheses or [result]]


@pytest.mark.parametrize(
    ("request_fields", "options"),
    [
        ({"temperature": 2, "top_p": 0.9, "seed": 7, "n": 3}, {"temperature": 2, "top_p": 0.9, "seed": 7}),
        ({"n": 3, "extra_body": {"num_beams": 4}}, {"num_beams": 4}),
        ({"n": 3, "best_of": 4, "temperature": 0, "top_p": 0.5}, {"num_beams": 4}),
    ],
)
def test_n_choices_are_the_librarys_whole_and_streamed(site, request_fields, options):
    expected = hypotheses(site, num_hypotheses=3, logprobs=True, **options)
    whole = complete(site, CORPUS[:2], logprobs=2, **request_fields)
    parts = [
        chunk.choices[0] for chunk in complete(site, CORPUS[:2], logprobs=2, stream=True, **request_fields)
    ]
    assert whole.usage.prompt_tokens == complete(site, CORPUS[:2]).usage.prompt_tokens
    for index, (choice, result) in enumerate(zip(whole.choices, expected, strict=True)):
        own, logprobs = [part for part in parts if part.index == index], choice.logprobs
        assert choice.text == "".join(part.text for part in own) == result.text
        assert choice.index == index
        assert choice.score == pytest.approx(result.score, abs=1e-4)
        assert logprobs.token_logprobs == pytest.approx(result.token_logprobs, abs=1e-4)
        for field in ("tokens", "text_offset"):
            assert [each for part in own for each in getattr(part.logprobs, field)] == getattr(
                logprobs, field
            )
        assert all(token in top for token, top in zip(logprobs.tokens, logprobs.top_logprobs, strict=True))


def test_best_of_returns_the_likeliest_samples(site):
    samples = hypotheses(site, temperature=2, seed=1, num_hypotheses=4)
    best = [
        max(group, key=lambda each: each.score / each.generated_tokens)
        for group in (samples[:4], samples[4:])
    ]
    done = complete(site, CORPUS[:2], temperature=2, seed=1, best_of=4)
    assert [(choice.index, choice.text, choice.logprobs) for choice in done.choices] == [
        (index, result.text, None) for index, result in enumerate(best)
    ]
    assert done.usage.completion_tokens == sum(sample.generated_tokens for sample in samples)


def test_a_stop_string_in_one_hypothesis_leaves_the_others_whole(site):
    expected = [each.text for each in hypotheses(site, num_beams=3, num_hypotheses=3)]
    done = complete(site, CORPUS[:2], n=3, stop=(stop := expected[0][-3:]), extra_body={"num_beams": 3})
    assert [choice.text for choice in done.choices] == [text.partition(stop)[0] for text in expected]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"num_beams": 6}, "more than 10 inputs"),
        ({"temperature": 1, "n": 6}, "more than 10 inputs"),
        ({"temperature": 1, "best_of": 2, "stream": True}, "Leave out `stream`"),
        ({"temperature": 1, "best_of": 2, "n": 3}, "below `n`"),
        ({"temperature": 1, "num_beams": 2}, "`num_beams` searches"),
    ],
)
def test_what_is_too_much_or_has_no_meaning_is_refused(site, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(site, CORPUS[:2], extra_body=fields)


@pytest.mark.parametrize(
    ("defaults", "fields", "expected"),
    [
        (BEAMS, {"temperature": 0}, BEAMS),
        (BEAMS, {"num_beams": 1}, {}),
        (BEAMS, {"temperature": 2}, {"temperature": 2}),
        (BEAMS, {"beta": 2}, {"beta": 2}),
        (BEAMS, {"num_hypotheses": 2, "block_size": 4}, BEAMS | {"num_hypotheses": 2, "block_size": 4}),
        (SAMPLING, {"temperature": 0}, {}),
        (SAMPLING, {"num_beams": 2}, {"num_beams": 2}),
        (SAMPLING, {"best_of": 3}, SAMPLING | {"num_hypotheses": 3}),
        ({"preset": "fast"}, {"beta": 1}, {}),
        ({"preset": "fast"}, {"num_beams": 2}, {"num_beams": 2}),
        ({"beta": 3, "block_size": 4}, {"preset": "fast"}, {"preset": "fast"}),
        ({"task": "summarization"}, {"prefix": ""}, {"prefix": ""}),
        ({"protect": True}, {"target_prefix": ["Das"]}, {"protect": True, "target_prefix": ["Das"]}),
    ],
)
def test_a_requests_options_replace_the_defaults_that_cannot_go_with_them(defaults, fields, expected):
    assert to_request({"prompt": "Hi", **fields}).options(Options(**defaults)) == Options(**expected)


def test_a_request_gets_the_servers_search_unless_it_has_its_own(site, monkeypatch):
    monkeypatch.setattr(site.model, "options", Options(**BEAMS))
    for fields, options in (({}, BEAMS), ({"num_beams": 1}, {})):
        done = complete(site, CORPUS[:2], extra_body=fields)
        assert [choice.text for choice in done.choices] == [each.text for each in hypotheses(site, **options)]


@pytest.mark.parametrize("beams", [1, "auto"])
def test_a_greedy_server_says_what_the_checkpoint_asks_for(tiny, caplog, beams):
    caplog.set_level("INFO", "blockdraft")
    bundle = tiny(
        "bart", eos_token_id=[2, *range(100, 106)], max_length=24, num_beams=3, length_penalty=2.0
    ).bundle
    caplog.clear()
    with running(bundle, options=Options(num_beams=beams)):
        eventually(lambda: "Serving" in caplog.text)
    assert ("asks for 3 beams" in caplog.text) == (beams == 1)
