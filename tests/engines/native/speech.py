"""What every build of the kernels must do for speech: attention in INT8, and ranges of tokens."""

import numpy as np

from blockdraft.engines.native import _kernels


def _softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def assert_int8_attention_is_near(instruction_set, length, size):
    """Keys and values have offsets and sizes that vary by feature, and some queries have one sharp peak."""
    rng = np.random.default_rng(length)
    queries, keys, values = rng.standard_normal((3, length, 2, size))
    queries[::3] = 1.5 * keys[::3]
    sizes, offsets = rng.uniform(0.2, 5, (2, size)), rng.normal(0, 10, (2, size))
    parts = queries / sizes, keys * sizes + offsets, values * sizes + offsets
    table = np.hstack([part.reshape(length, -1) for part in parts]).astype(np.float32)
    weights = _softmax(np.einsum("qhf,khf->hqk", queries, keys) * size**-0.5)
    expected, outputs = np.einsum("hqk,khf->qhf", weights, values), []
    for threads, before in (1, []), (3, [0, 0]):
        program = _kernels.Program(_kernels.Pool(threads), instruction_set)
        program.lookup(table=table)
        program.attention(0, False, heads=2, scale=size**-0.5, in_int8=True)
        program.output(1)
        states = np.zeros((1, len(before) + length, 2 * size), np.float32)
        program.encode(
            [_kernels.Row(ids) for ids in (before, list(range(length))) if ids], {"encoder_states": states}
        )
        outputs.append(states[0, len(before) :].reshape(length, 2, size))
    np.testing.assert_array_equal(*outputs)
    errors = (outputs[0] - offsets) / sizes - expected
    assert np.sqrt(np.mean(errors**2)) < 0.04 * np.sqrt(np.mean(expected**2))


def assert_ranges_are_kept(instruction_set):
    """A screened head and a full one give the same bits, and NumPy's tokens."""
    rng, (vocabulary, first, count) = np.random.default_rng(0), (4200, 4000, 40)
    states, weight = (rng.standard_normal((rows, 24), np.float32) for rows in (count, vocabulary))
    weight[first:] *= 0.9
    ranges = np.sort(
        np.stack([rng.integers(0, first, (count, 2)), rng.integers(first, vocabulary, (count, 2))], 1)
    )
    ranges[0], ranges[1, 0], ranges[2, 1] = [[0, vocabulary], [0, 0]], 0, 0
    logits, expected, outweighed = states @ weight.T, [], 0
    banned = np.stack([logits.argmax(1), first + logits[:, first:].argmax(1)], 1)
    np.put_along_axis(logits, banned, -np.inf, 1)
    for row, bounds in zip(logits, ranges, strict=True):
        tokens, timestamps = (np.arange(*pair) for pair in bounds)
        wins = np.logaddexp.reduce(row[timestamps]) > row[tokens].max(initial=-np.inf)
        allowed = timestamps if wins else np.concatenate([tokens, timestamps])
        outweighed += wins and row[timestamps].max() < row[tokens].max(initial=-np.inf)
        expected.append(allowed[row[allowed].argmax()])
    assert outweighed
    scores = []
    for screens in (True, False):
        program = _kernels.Program(_kernels.Pool(2), instruction_set, screens=screens)
        program.lookup(table=states)
        program.head(0, weight)
        program.timestamps(weight[first:])
        outputs = {"best_ids": np.zeros((1, count, 3), np.int64), "best_scores": np.zeros((1, count, 3), "f")}
        inputs = {"allowed_ranges": ranges.reshape(1, count, 4), "banned": banned[None]}
        program.decode([_kernels.Row([0])], [list(range(count))], [0], [], inputs, outputs)
        assert program.is_screening == screens
        assert outputs["best_ids"][0, :, 0].tolist() == expected
        scores.append(outputs["best_scores"])
    np.testing.assert_array_equal(*scores)
