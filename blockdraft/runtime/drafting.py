"""Gathering a batch's drafts, and cutting them to a width that pays."""

from blockdraft.runtime.drafters import Drafter
from blockdraft.runtime.sequence import Sequence

LONGEST_ADAPTIVE_DRAFT = 15
_FIXED_COST = 20  # of a pass on a CPU, mostly reading the weights, in units of one more token in it
_ACCEPTANCE = 0.7  # the chance that a drafted token is accepted, once those before it are


def propose(batch: list[Sequence]) -> list[list[int]]:
    """A draft for each sequence, from its own drafter."""
    drafts: dict[Sequence, list[int]] = {it: [] for it in batch}
    served: dict[int, tuple[Drafter, list[Sequence]]] = {}
    for sequence in batch:
        if sequence.drafter is not None and sequence.draft_room:
            served.setdefault(id(sequence.drafter), (sequence.drafter, []))[1].append(sequence)
    for drafter, group in served.values():
        limits = [min(it.options.block_size or LONGEST_ADAPTIVE_DRAFT, it.draft_room) for it in group]
        for sequence, draft, limit in zip(group, drafter.draft(group, limits), limits, strict=True):
            drafts[sequence] = [int(token) for token in draft[:limit]]
    if len(batch) == 1:  # no padding to weigh, so the drafter's own choice stands
        return list(drafts.values())
    fixed = max((len(draft) for it, draft in drafts.items() if it.options.block_size), default=0)
    width = max(fixed, shared_width([len(draft) for draft in drafts.values()]))
    return [draft[:width] for draft in drafts.values()]


def shared_width(lengths: list[int]) -> int:
    """The draft length that gives the most tokens a second, when every row is padded to it."""
    rows, tokens, speeds = len(lengths), 0.0, []
    for width in range(max(lengths) + 1):
        tokens += _ACCEPTANCE**width * sum(length >= width for length in lengths)
        speeds.append(tokens / (_FIXED_COST + rows * (width + 1)))
    return speeds.index(max(speeds))
