"""The two things asked of every build of the kernels: ONNX Runtime's scores, and the same bits in any pass.

As a script, it checks the bits on the best instruction set, and saves its scores for another process.
"""

import pickle
import random
import sys
from pathlib import Path

import numpy as np

from blockdraft import Generator
from blockdraft.engines.native import _kernels
from blockdraft.engines.rows import Row, Source, Tree
from tests.engines.native import heads, speech, trials

SAVED_SEEDS = 2


def random_scores(generator, seeds):
    verifier = generator.runtime.backend.engines["verifier"]
    return [scores for seed in range(seeds) for scores in trials.random_passes(verifier, seed)]


def assert_as_on_onnx_runtime(scores, bundle, precision, seeds):
    reference, errors = Generator.load(bundle, backend="onnxruntime", precision=precision, threads=1), []
    for actual, expected in zip(scores, random_scores(reference, seeds), strict=True):
        for name in ("best_scores", "log_sum_exp", "named_logits", "hidden_states", "logits"):
            error = np.abs(getattr(actual, name) - getattr(expected, name)).mean()
            errors.append(error / expected.logits.std())
        assert precision == "int8" or (actual.best_ids == expected.best_ids).mean() > 0.95
    if precision == "fp32":
        assert np.max(errors) < 1e-3
    else:  # Where a last bit differs, a value may be quantised a step apart, which random weights amplify.
        assert np.median(errors) < 0.02
        assert np.quantile(errors, 0.1) < 1e-4
        assert np.max(errors) < 0.3


def assert_same_bits(bundle, precision, instruction_set, settings=((2, 40, 0), (3, 7, 2), (2, 1, 5))):
    """Each setting gives the threads, the width of a block and the number of other rows."""
    rng = random.Random(0)
    source, tokens = trials.random_ids(rng, 37), trials.random_ids(rng, 40)

    def scored(threads, width, neighbours):
        generator, passes = trials.load(bundle, precision, instruction_set, threads), []
        verifier = generator.runtime.backend.engines["verifier"]
        others = [Row(Source.of_ids(trials.random_ids(rng, rng.randint(1, 150)))) for _ in range(neighbours)]
        verifier.encode([*others, row := Row(Source.of_ids(source))])
        for start in range(0, len(tokens), width):
            tree, nodes = Tree([], []), [-1]
            for token in tokens[start : start + width]:
                decoys = rng.randrange(3) if neighbours else 0  # Siblings leave gaps in its slots.
                tree.tokens += [*trials.random_ids(rng, decoys), token]
                tree.parents += nodes[-1:] * (decoys + 1)
                nodes.append(len(tree.tokens) - 1)
            trees = {other: trials.random_tree(rng, rng.randint(1, 20)) for other in others}
            scores = verifier.score(trees | {row: tree}, trials.EVERYTHING)[row]
            parts = scores._replace(named_logits=scores.log_sum_exp, alignment=scores.log_sum_exp)
            passes.append(np.hstack([part[nodes[1:]] for part in parts]))
            verifier.keep(row, nodes[-1:])
        return np.vstack(passes)

    expected = scored(threads=1, width=1, neighbours=0)
    for setting in settings:
        np.testing.assert_array_equal(scored(*setting), expected)


def assert_nibbles_multiply(instruction_set):
    """Compare a 4-bit product with NumPy's. Each output and each line has a size of its own."""
    rng = np.random.default_rng(0)
    inputs, bias = rng.standard_normal((13, 200), np.float32), rng.standard_normal(70, np.float32)
    weight = rng.standard_normal((70, 200), np.float32) * np.float32(4) ** (np.arange(200) // 64 % 3)
    weight = (weight * rng.uniform(0.1, 10, (70, 1))).astype(np.float32)
    for is_rectified in (False, True):
        given = np.maximum(inputs, 0) if is_rectified else inputs
        program = _kernels.Program(_kernels.Pool(2), instruction_set, bits=4)
        program.lookup(table=given)
        program.linear(0, weight, bias=bias, is_rectified=is_rectified)
        program.output(1)
        outputs = []
        for count in range(1, 14):  # Each height of a tile has a kernel of its own.
            outputs.append(np.zeros((1, count, 70), np.float32))
            program.encode([_kernels.Row(list(range(count)))], {"encoder_states": outputs[-1]})
        for output in outputs:
            np.testing.assert_array_equal(output[0], outputs[-1][0, : output.shape[1]])
        sizes = np.sqrt(given**2 @ weight.T**2)
        errors = (outputs[-1][0] - given @ weight.T - bias) / sizes
        assert 0.05 < errors.std() < 0.12  # Sixteen even levels leave about a tenth of a normal variable.
        assert np.abs(errors).max() < 0.6


def main(output, *bundles):
    best, scores = _kernels.instruction_sets()[0], {}
    for bundle in bundles:
        for precision in ("fp32", "int8"):
            assert_same_bits(bundle, precision, best, settings=((2, 40, 0), (3, 7, 2)))
            scores[bundle, precision] = random_scores(trials.load(bundle, precision, best), SAVED_SEEDS)
    assert_nibbles_multiply(best)
    speech.assert_int8_attention_is_near(best, 150, 64)
    speech.assert_ranges_are_kept(best)
    for spoil in heads.SCREENED:
        assert heads.assert_screen_is_exact(spoil, 0, best)[0]
    Path(output).write_bytes(pickle.dumps((_kernels.__file__, best, scores)))


if __name__ == "__main__":
    main(*sys.argv[1:])
