"""Heads with hostile weights, screened and not. It imports no torch, so it also runs on other builds."""

import numpy as np

from blockdraft.engines.native import _kernels

ROWS, STATES = 4211, 12
POOLS = {threads: _kernels.Pool(threads) for threads in (1, 3)}


def ties(rng, weight, states):
    """Each state's best row has exact copies, and others that differ from it in one last bit."""
    for best in (states @ weight.T).argmax(1):
        copies = rng.choice(ROWS, 12, replace=False)
        weight[copies] = weight[best]
        weight.view(np.int32)[copies[:6], rng.integers(weight.shape[1], size=6)] += rng.choice([-1, 1], 6)


def outliers(rng, weight, states):
    weight[rng.choice(ROWS, 5)] *= 1000
    weight[rng.choice(ROWS, 50), rng.integers(weight.shape[1], size=50)] *= 300
    states[:, rng.integers(weight.shape[1])] *= 30


def uneven_columns(rng, weight, states):
    sizes = np.float32(10) ** rng.integers(-6, 6, weight.shape[1]).astype(np.float32)
    weight *= sizes
    states /= sizes
    weight[:, 0] = weight[rng.choice(ROWS, 20)] = 0


def cancellation(rng, weight, states):
    """The logits are small differences of large sums, so FP32's own rounding decides their order."""
    weight[:, :2] += np.float32([1e5, -1e5])
    states[:, :2] = 3


def worst_rounding(rng, weight, states):
    """Each state's best row needs the whole bound: its weights all round down, and its rivals' are exact."""
    states[:], weight[:], width = np.sign(states), np.sign(weight), weight.shape[1]
    weight[3::6] = -weight[::6]  # Every third row is sampled, so each column has mean 0 and size 1.
    for index, state in enumerate(states):
        rows = 3 * np.arange(12 * index, 12 * index + 12) + 1
        weight[rows] = state * np.where(np.arange(width) < 0.45 * width, 2, 1)
        weight[rows[0]] = state * 1.499
        weight[rows, 0] = state[0] * rng.choice([64, 127])  # With the largest level here, a step is 1.


def tiny(rng, weight, states):
    weight *= np.float32(rng.choice([1e-12, 1e-20, 1e-38]))
    states *= np.float32(rng.choice([1, 1e-20]))


def huge(rng, weight, states):
    weight[rng.integers(ROWS)] *= np.float32(rng.choice([1e10, 1e20, 1e37]))
    states[0] *= np.float32(rng.choice([1, 1e10, 1e30]))


def not_finite(rng, weight, states):
    target = states if rng.integers(2) else weight
    target[rng.integers(len(target)), 0] = rng.choice([np.nan, np.inf, -np.inf])


def all_alike(rng, weight, states):
    weight[:] = weight[0]


def plain(rng, weight, states):
    pass


SCREENED = [plain, ties, outliers, uneven_columns, cancellation, worst_rounding]
UNSCREENABLE = [tiny, huge, not_finite, all_alike]


class Case:
    """A decoder that is only a head: token i stands for state i."""

    def __init__(self, spoil, seed, instruction_set):
        self.rng = rng = np.random.default_rng(seed)
        width, self.instruction_set = rng.choice([37, 64, 200]), instruction_set
        self.weight = rng.standard_normal((ROWS, width), np.float32)
        self.states = rng.standard_normal((STATES, width), np.float32) * np.float32(3 / width**0.5)
        with np.errstate(all="ignore"):
            spoil(rng, self.weight, self.states)
            likeliest = np.argsort(-self.states @ self.weight.T)[:, :8]
        self.bias = rng.standard_normal(ROWS, np.float32) if spoil in (plain, outliers) else None
        self.penalty = float(rng.choice([1, 1.3, 0.5]))
        # The rules hit the best rows, some of them twice, and have the padding's id too.
        choices = np.hstack([likeliest, np.full((STATES, 1), ROWS), rng.integers(ROWS, size=(STATES, 3))])
        self.rules = {name: rng.choice(choices, 4, axis=1)[None].copy() for name in ("banned", "penalised")}
        self.named = rng.integers(ROWS, size=(1, STATES, 2))

    def program(self, *, screens, threads=3):
        program = _kernels.Program(POOLS[threads], self.instruction_set, screens=screens)
        program.lookup(table=self.states)
        program.head(0, self.weight, bias=self.bias, penalty=self.penalty)
        return program

    def answers(self, program, candidates, *, sums, tokens=slice(None)):
        block = list(range(STATES))[tokens]
        inputs = {
            name: ids[:, tokens].copy() for name, ids in (self.rules | {"named_ids": self.named}).items()
        }
        widths = {"best_scores": candidates, "named_logits": 2} | ({"log_sum_exp": 1} if sums else {})
        outputs = {name: np.zeros((1, len(block), width), np.float32) for name, width in widths.items()}
        outputs["best_ids"] = np.zeros((1, len(block), candidates), np.int64)
        program.decode([_kernels.Row([0])], [block], [0], [], inputs, outputs)
        return {name: array[0] for name, array in outputs.items()}


def assert_screen_is_exact(spoil, seed, instruction_set):
    """Return whether the screen answered for a lone token, and for the whole block, without giving way.

    A new screen has the credit to score every row again once, so a lone token tests even a wide bound.
    """
    case, has_screened = Case(spoil, seed, instruction_set), []
    full, lone = case.program(screens=False), slice(seed % STATES, seed % STATES + 1)
    for tokens, sums, candidates in [(lone, False, 5), (slice(None), False, 1), (slice(None), True, 20)]:
        screened = case.program(screens=True)
        actual, expected = (
            case.answers(each, candidates, sums=sums, tokens=tokens) for each in (screened, full)
        )
        if sums:
            np.testing.assert_allclose(actual.pop("log_sum_exp"), expected.pop("log_sum_exp"), 3e-7, 5e-5)
        for name, values in expected.items():
            np.testing.assert_array_equal(actual[name], values, err_msg=f"{name}, {spoil.__name__}, {seed}")
        has_screened.append(screened.is_screening)
    return has_screened[0], all(has_screened)
