"""The public way to encode and to score, beside `transformers`."""

import numpy as np
import pytest
import torch

from blockdraft import Generator, Options
from blockdraft.errors import InputError, OptionError
from blockdraft.export.precision import sensitivity
from blockdraft.runtime.scoring import Scorer
from tests.calls import results_of, submitted
from tests.drafters import full_ids
from tests.tiny import CORPUS

SOURCE, TOKENS = list(range(5, 45)), list(range(60, 20, -1))


@pytest.mark.usefixtures("backend")
def test_encoder_states_come_back_in_order(tiny):
    model, sources = tiny("t5"), [list(range(5, 6 + 7 * index % 40)) for index in range(20)]
    for source, states in zip(sources, Scorer(model.generator).encode(sources), strict=True):
        expected = model.model.encoder(torch.tensor([source])).last_hidden_state[0]
        np.testing.assert_allclose(states, expected, atol=2e-4)


@pytest.mark.usefixtures("backend")
def test_log_probabilities_are_from_before_the_rules_and_a_running_stream_is_unharmed(tiny):
    model = tiny("t5", repetition_penalty=1.3)
    with submitted(model.generator, CORPUS[:1], Options(max_new_tokens=30), streamed=True) as stream:
        scores = Scorer(model.generator).score(SOURCE, TOKENS[:-1], named=[[token] for token in TOKENS[1:]])
        [result] = results_of(stream)
    expected = torch.tensor(model.logits(SOURCE, TOKENS[:-1])).log_softmax(-1)[range(39), TOKENS[1:]]
    np.testing.assert_allclose((scores.named_logits - scores.log_sum_exp)[:, 0], expected, atol=2e-4)
    assert full_ids(result) == model.greedy(CORPUS[0], max_new_tokens=30)


def test_int8_probabilities_sum_to_one_over_the_rescored_candidates(tiny, monkeypatch):
    monkeypatch.setattr(sensitivity, "TOLERANCE", 100)
    generator = Generator.load(tiny("bart", "fp32,int8", max_length=30).bundle, precision="int8", threads=1)
    scores = Scorer(generator).score(SOURCE, TOKENS, candidates=64, named=[[9]] * 40)
    total = np.exp(scores.best_scores - scores.log_sum_exp).sum(1)
    assert 0.9 < total.min() <= total.max() < 1 + 1e-5


def test_a_plain_pass_computes_no_log_sum_exp_and_only_two_candidates(tiny):
    generator, shapes = Generator.load(tiny("t5").bundle, threads=1), set()
    run = generator.runtime.loop.verifier.run

    def recorded(blocks, inputs, outputs):
        shapes.update((name, array.shape[-1]) for name, array in outputs.items())
        run(blocks, inputs, outputs)

    generator.runtime.loop.verifier.run = recorded
    generator.generate(CORPUS, Options(max_new_tokens=5))
    assert shapes == {("best_ids", 2), ("best_scores", 2)}


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (OptionError, "Give 1 to 64", {"candidates": 65}),
        (OptionError, "for each decoder id", {"named": [[5]]}),
        (InputError, "unknown id", {"named": [[5], [999]]}),
        (InputError, "unknown id", {"decoder_ids": [-1]}),
        (InputError, "unknown id", {"source_ids": [999]}),
        (InputError, "Give 1 to 256", {"decoder_ids": [5] * 257}),
    ],
)
def test_bad_arguments_are_explained(tiny, error, message, arguments):
    with pytest.raises(error, match=message):
        Scorer(tiny("bart").generator).score(**{"source_ids": SOURCE, "decoder_ids": [5, 6]} | arguments)
