"""One draft-verify step over a batch. Plain decoding is the empty draft."""

import numpy as np

from blockdraft.runtime.drafting.planner import Planner
from blockdraft.runtime.model.verifier import Verifier
from blockdraft.runtime.search.sequence import Sequence


def step(verifier: Verifier, planner: Planner, batch: list[Sequence]) -> None:
    """Advance each sequence by at least one token. `batch[i]` owns row i of the verifier's cache."""
    drafts, rules = zip(*map(Sequence.screen, batch, planner.propose(batch)), strict=True)
    blocks = [[it.tokens[-1], *draft] for it, draft in zip(batch, drafts, strict=True)]
    # [batch, block, candidates]. Cache entries of rejected tokens are overwritten by the next block.
    ids, scores = verifier.score(blocks, [it.generated for it in batch], list(rules))
    accepted = {}
    for row, sequence in enumerate(batch):
        if np.isfinite(scores[row]).all():
            best = ids[row].tolist()
            accepted[sequence] = _accept(sequence, drafts[row], best, scores[row].tolist())
            sequence.foreseen = best[min(len(accepted[sequence]), len(drafts[row]))][:2]
            sequence.extend(accepted[sequence])
        else:
            sequence.overflowed = True
            sequence.finish("error", "The model's scores are not finite. Run `blockdraft check` on it.")
    planner.learn(accepted)


def _accept(
    sequence: Sequence, draft: list[int], ids: list[list[int]], scores: list[list[float]]
) -> list[int]:
    """The drafted tokens up to the first that fails, then the verifier's own choice at that position."""
    count = 0
    while count < len(draft) and (
        sequence.rules.forced(sequence.generated + count) is not None  # `screen` let only that token through
        or sequence.verification.accepts(draft[count], ids[count], scores[count])
    ):
        count += 1
    forced = sequence.rules.forced(sequence.generated + count)
    return [*draft[:count], ids[count][0] if forced is None else forced]
