"""A window's ids are those of `transformers`, on every backend, however it is drafted or batched."""

from functools import cache

import numpy as np
import pytest
import torch

from blockdraft import Options
from blockdraft.engines.rows import Head, Row, Tree
from tests.drafters import Scripted, accepted_tokens
from tests.speech.reference import features, generated, with_timestamps
from tests.tiny_whisper import sound

pytestmark = pytest.mark.usefixtures("backend")

SOUNDS = [sound(seconds, seed) for seed, seconds in enumerate([2, 0.3, 1.5, 1.99])]
KINDS = {
    "english": {"multilingual": False, "seed": 1},
    "turbo": {"config": {"num_mel_bins": 128, "decoder_layers": 1, "encoder_layers": 3}, "seed": 2},
    "usual": {},
}


@cache
def answers(model, **settings):
    return [generated(model, samples, **settings) for samples in SOUNDS]


def oracle(model, expected, right):
    """Drafts each sound's answer, of which only the first `right` tokens are correct."""
    whisper = model.generator.speech.whisper
    rows = {
        whisper.source(samples, raw=True).features.tobytes(): ids
        for samples, ids in zip(SOUNDS, expected, strict=True)
    }

    def script(sequence):
        rest = rows[sequence.row.source.features.tobytes()][sequence.generated - len(sequence.rules.prefix) :]
        return rest[:right] + [token + 1 for token in rest[right:]]

    return Scripted(script)


@pytest.mark.parametrize("beams", [5, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_raw_ids(tiny, kind, beams):
    model = tiny("whisper", **KINDS[kind])
    expected = answers(model, num_beams=beams)
    assert len(set(map(tuple, expected))) > 2
    for size in (1, 8):
        results = model.generator.transcribe(SOUNDS, Options(raw=True, num_beams=beams, batch_size=size))
        assert [result.token_ids for result in results] == expected


def test_a_given_language_a_translation_and_a_prompt(tiny):
    model = tiny("whisper")
    prompt = model.tokenizer.get_prompt_ids("The ferry, café", return_tensors="pt")
    for options, settings in [
        ({"language": "Spanish"}, {"language": "es"}),
        ({"language": "de-AT", "translate": True}, {"language": "de", "task": "translate"}),
        ({"prompt": "The ferry, café"}, {"prompt_ids": prompt}),
        ({"max_new_tokens": 5, "no_repeat_ngram_size": 1}, {"max_new_tokens": 5, "no_repeat_ngram_size": 1}),
    ]:
        [result] = model.generator.transcribe(SOUNDS[0], Options(raw=True, **options))
        assert result.token_ids == generated(model, SOUNDS[0], **settings) != answers(model)[0]


@pytest.mark.every_backend
@pytest.mark.parametrize("right", [0, 2, 100])
def test_timestamp_rules_hold_at_every_drafted_position(tiny, right):
    model = tiny("whisper")
    expected = answers(model, return_timestamps=True, language="en")
    options = Options(language="en", drafter=oracle(model, expected, right), block_size=6)
    sequences = [request.sequence for request in with_timestamps(model.generator, SOUNDS, options)]
    assert [each.output_ids(2) for each in sequences] == expected
    assert any(any(each.drafted[2:]) for each in sequences) == bool(right)


def test_the_summed_probability_decides_some_of_those_timestamps(tiny):
    model = tiny("whisper")
    settings = {"return_timestamps": True, "language": "en"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.model.generation_config, "_detect_timestamp_from_logprob", False, raising=False)
        without = [generated(model, samples, **settings) for samples in SOUNDS]
    assert without != answers(model, **settings)


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"num_beams": 5}, {"num_beams": 5}),
        ({"temperature": 1, "top_k": 1}, {}),  # The host applies the rules in these two.
        ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
    ],
)
def test_timestamp_rules_in_other_searches(tiny, options, settings):
    model = tiny("whisper")
    requests = with_timestamps(model.generator, SOUNDS, Options(language="en", **options))
    expected = answers(model, return_timestamps=True, language="en", **settings)
    assert [request.hypothesis(0).output_ids(2) for request in requests] == expected


def test_a_checkpoints_own_penalty_reaches_the_timestamps(tiny):
    model = tiny("whisper", repetition_penalty=3.0)
    requests = with_timestamps(model.generator, SOUNDS, Options(language="en"))
    expected = answers(model, return_timestamps=True, language="en")
    assert [request.sequence.output_ids(2) for request in requests] == expected


def test_a_drafter_changes_no_raw_id(tiny):
    model = tiny("whisper")
    options = Options(raw=True, drafter=oracle(model, answers(model), 3), block_size=5)
    results = model.generator.transcribe(SOUNDS, options)
    assert [result.token_ids for result in results] == answers(model)
    assert accepted_tokens(results)


def test_the_alignment_is_the_mean_attention_of_the_checkpoints_heads(tiny):
    model, tokens = tiny("whisper"), [321, 322, 327, 331, 40, 50, 60]
    loop, row = model.generator.runtime.loop, Row(model.generator.speech.whisper.source(SOUNDS[0], raw=True))

    def score():
        loop.verifier.encode([row])
        return loop.verifier.score({row: Tree.chain(tokens)}, Head(alignment=True))[row].alignment

    eager = (
        type(model.model).from_pretrained(model.checkpoint, attn_implementation="eager").requires_grad_(False)
    )
    layers = eager(
        features(model.checkpoint, SOUNDS[0]),
        decoder_input_ids=torch.tensor([tokens]),
        output_attentions=True,
    ).cross_attentions
    np.testing.assert_allclose(loop.run_alone(score), (layers[2][0, 1] + layers[0][0, 2]) / 2, atol=2e-3)
