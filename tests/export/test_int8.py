"""INT8 on the CPU: near to the checkpoint, and the same to the last bit whatever else shares the pass."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Costs
from blockdraft.engines.rows import Row, Source, Tree
from blockdraft.export import export_bundle
from blockdraft.export.precision import low_precision, sensitivity
from tests.drafters import Scripted
from tests.tiny import CORPUS, save_checkpoint

SOURCE, TOKENS = list(range(5, 45)), list(range(60, 20, -1))


@pytest.fixture(
    scope="module",
    params=[
        *product(["t5", "t5-1.1", "bart", "marian-separate"], ["cpu"]),
        *product(["t5", "bart"], ["onnxruntime"]),
    ],
    ids="-".join,
)
def quantised(request, tiny):
    """With every layer in INT8, however sensitive its random weights are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sensitivity, "TOLERANCE", 100)
        model = tiny(request.param[0], "fp32,int8", max_length=30)
    return model, Generator.load(model.bundle, backend=request.param[1], precision="int8", threads=2)


def scored(verifier, width, neighbours=()):
    first, *others = rows = [
        Row(Source.of_ids(SOURCE)),
        *(Row(Source.of_ids([7] * length)) for length in neighbours),
    ]
    verifier.encode(rows)
    passes = []
    for at in range(0, len(TOKENS), width):
        tree = Tree.chain(TOKENS[at : at + width])
        passes.append(verifier.score({first: tree} | dict.fromkeys(others, Tree.chain([9])))[first])
        verifier.keep(first, [len(tree.tokens) - 1])
    verifier.reset()
    return [np.concatenate([scores[part] for scores in passes]) for part in (0, 1)]


@pytest.mark.parametrize("search", [{"num_beams": 3}, {"temperature": 2, "seed": 1, "logprobs": True}])
def test_beams_and_samples_do_not_depend_on_drafts_or_the_batch(quantised, search):
    plain, drafted = (
        quantised[1].generate(CORPUS, Options(raw=True, max_new_tokens=12, **search, **speed))
        for speed in ({"drafter": "none", "batch_size": 1}, {"block_size": 6})
    )
    assert [(each.token_ids, pytest.approx(each.score, abs=1e-4)) for each in plain] == [
        (each.token_ids, each.score) for each in drafted
    ]


def test_scores_stay_near_the_checkpoints_and_in_order(quantised):
    model, generator = quantised
    ids, scores = scored(generator.runtime.loop.verifier, 40)
    logits = model.logits(SOURCE, TOKENS)
    assert np.abs(scores - np.take_along_axis(logits, ids, -1)).mean() < 0.2 * logits.std()
    assert (np.diff(scores) <= 0).all()


@settings(max_examples=15)
@example(width=3, neighbours=[40, 45, 37])  # near enough in length to be encoded together
@given(width=st.integers(2, 40), neighbours=st.lists(st.integers(1, 200), max_size=3))
def test_scores_depend_on_neither_the_block_nor_the_batch(quantised, width, neighbours):
    verifier = quantised[1].runtime.loop.verifier
    expected = scored(verifier, 1)
    np.testing.assert_array_equal(scored(verifier, width, neighbours), expected)
    np.testing.assert_array_equal(scored(verifier, 1, neighbours), expected)


def test_a_short_line_is_the_same_alone_and_among_long_ones(quantised):
    generator, short = quantised[1], "Total: €7.45"
    [alone] = generator.generate(short, Options(raw=True, drafter="none"))
    drafter = Scripted(lambda sequence: alone.token_ids[sequence.generated :])
    among = generator.generate(
        [short, *CORPUS * 3], Options(raw=True, drafter=drafter, batch_size=16, block_size=4)
    )
    assert alone.error is None
    assert among[0].token_ids == alone.token_ids
    assert among[0].verifier_passes < alone.verifier_passes


def test_the_planner_branches_only_where_a_side_branch_is_the_same_to_the_last_bit(quantised):
    backend = quantised[1].backend
    generator, trees = Generator.load(quantised[0].bundle, backend=backend, precision="int8", threads=1), []
    score = generator.runtime.loop.verifier.score
    generator.runtime.loop.verifier.score = lambda rows: trees.extend(rows.values()) or score(rows)
    generator.use_costs(Costs([1], [1, 16], [[1, 1]], None))
    generator.generate(CORPUS, Options(raw=True))
    assert max(len(tree.tokens) for tree in trees) > 2
    assert all(tree.parents == Tree.chain(tree.tokens).parents for tree in trees) == (
        backend == "onnxruntime"
    )


def test_a_repetition_penalty_acts_on_the_rescored_logit(tiny, monkeypatch):
    monkeypatch.setattr(sensitivity, "TOLERANCE", 100)
    verifier = Generator.load(
        tiny("bart", "int8", repetition_penalty=2.0).bundle, threads=1
    ).runtime.backend.engines["verifier"]
    verifier.encode([row := Row(Source.of_ids(SOURCE))])
    free = verifier.score({row: Tree.chain([9])})[row]
    tree = Tree([9], [-1], penalised=[list(range(320))])
    np.testing.assert_array_equal(verifier.score({row: tree})[row].best_scores, free.best_scores / 2)


def test_the_rules_hold_through_the_second_scoring(tiny):
    model = tiny("bart", "int8", suppress_tokens=list(range(314)), no_repeat_ngram_size=2, max_length=20)
    [result] = Generator.load(model.bundle, threads=1).generate(CORPUS[0])
    pairs = list(zip(result.token_ids, result.token_ids[1:], strict=False))
    assert min(result.token_ids) >= 314
    assert len(pairs) == len(set(pairs)) > 10


@pytest.mark.parametrize("deadline", [np.inf, 0])
def test_a_layer_with_an_outlier_is_found_and_left_unquantised(tmp_path, monkeypatch, deadline):
    monkeypatch.setattr(
        low_precision, "sensitive_sites", partial(sensitivity.sensitive_sites, deadline=deadline)
    )
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(save_checkpoint(tmp_path, "t5", calm=True))
    layer = model.decoder.block[1].layer[2].DenseReluDense
    layer.wi.weight.data[:6] *= 1e4  # the same function, with a few hidden units that dominate the rest
    layer.wo.weight.data[:, :6] /= 1e4
    layer.wo.weight.data *= 4
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(sensitivity, "TOLERANCE", 0.05)
    monkeypatch.setattr(sensitivity, "_MIN_HALVINGS", 1)
    bundle = export_bundle(tmp_path, tmp_path / "bundle", precision="int8")
    found = Bundle.open(bundle.folder).manifest.calibration.tunings["int8"].unquantised
    assert "decoder.1.ff.down" in found
    assert (len(found) == 1) == (deadline > 0)  # with no time left, its whole group stays


def test_drafters_work_with_int8(tiny, trained, tmp_path):
    checkpoint = tiny("t5", calm=True, max_length=14).checkpoint
    for drafter in (checkpoint, trained("step")[0]):
        generator = Generator(
            export_bundle(checkpoint, tmp_path / "bundle", precision="int8", drafter=drafter)
        )
        drafted, plain = (
            generator.generate(CORPUS, Options(drafter=name, block_size=4)) for name in ("model", "none")
        )
        assert [result.token_ids for result in drafted] == [result.token_ids for result in plain]
        assert sum(result.verifier_passes for result in drafted) < sum(
            result.verifier_passes for result in plain
        )
