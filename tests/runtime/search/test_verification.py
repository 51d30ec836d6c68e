"""Relaxed Spec-Verification, against the paper's rule applied to `transformers` logits."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockdraft import Options
from tests.drafters import Scripted
from tests.tiny import CORPUS

pytestmark = pytest.mark.usefixtures("backend")

LIMIT, BLOCK = 16, 4


@cache
def logits(model, source, history):
    return model.logits(list(source), list(history))


def near_miss(model, source, history, ranks):
    """A draft whose tokens have the given ranks under the model."""
    draft = []
    for at in range(len(history), len(history) + BLOCK):
        order = np.argsort(-logits(model, tuple(source), (*history, *draft))[-1])
        draft.append(int(order[ranks[at % len(ranks)]]))
    return draft


def reference_decode(model, source, ranks, beta, tau):
    history, passes = [model.model.config.decoder_start_token_id], 0
    while len(history) <= LIMIT:
        draft = near_miss(model, source, history, ranks)[: LIMIT - len(history)]
        rows = logits(model, tuple(source), (*history, *draft))[len(history) - 1 :]
        passed = [
            (row > row[token]).sum() < beta and row.max() - row[token] <= tau
            for token, row in zip(draft, rows, strict=False)
        ]
        count = [*passed, False].index(False)
        history += [*draft[:count], int(rows[count].argmax())]
        passes += 1
    return history[1:], passes


@settings(max_examples=8)
@given(
    ranks=st.lists(st.integers(0, 5), min_size=1, max_size=6),
    beta=st.integers(1, 5),
    tau=st.sampled_from([0.0, 0.2, 1.0, 3.0]),
)
def test_beta_and_tau_follow_the_paper(tiny, ranks, beta, tau):
    model = tiny("bart", eos_token_id=None)
    drafter = Scripted(lambda sequence: near_miss(model, sequence.source_ids, sequence.tokens, ranks))
    options = Options(drafter=drafter, block_size=BLOCK, beta=beta, tau=tau, max_new_tokens=LIMIT)
    [result] = model.generator.generate(CORPUS[0], options)
    source = model.tokenizer(CORPUS[0]).input_ids
    assert (result.token_ids, result.verifier_passes) == reference_decode(model, source, ranks, beta, tau)
