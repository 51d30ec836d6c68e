"""One draft-verify step over a batch. Plain decoding is a tree of one token."""

from blockdraft.runtime.drafting.planner import Planner
from blockdraft.runtime.model.verifier import Verifier
from blockdraft.runtime.scheduling.request import Request


def step(verifier: Verifier, planner: Planner, batch: list[Request]) -> None:
    """Advance each request by at least one token."""
    drafts = planner.propose({request.sequence: request.drafters for request in batch})
    trees = {request.row: request.search.expand(drafts[request.sequence]) for request in batch}
    scores = verifier.score(trees)
    for request in batch:
        if not request.row.overflowed:
            verifier.keep(request.row, request.search.advance(scores[request.row]))
        request.record_pass()
    planner.learn()
