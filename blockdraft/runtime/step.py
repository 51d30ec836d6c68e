"""What is done to requests on an engine: encode them, advance them by one step, and free their rows."""

from collections import defaultdict

from blockdraft.engines.base import Engine
from blockdraft.engines.rows import Features
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.planner import Planner
from blockdraft.runtime.request import Request
from blockdraft.runtime.search.sequence import Sequence


def encode(verifier: Engine, requests: list[Request]) -> None:
    """Encode new sources for the verifier, and then for each drafter that reads them."""
    served = defaultdict[Proposer, dict[Sequence, Features | None]](dict)
    for request, states in zip(requests, verifier.encode([each.row for each in requests]), strict=True):
        for drafter in request.drafters:
            served[drafter][request.sequence] = states
    for drafter, sequences in served.items():
        drafter.encode(sequences)


def step(verifier: Engine, planner: Planner, batch: list[Request]) -> None:
    """Advance each request by at least one token. Plain decoding is a tree of one token."""
    drafts = planner.propose({request.sequence: request.drafters for request in batch})
    max_width = verifier.max_width(len(batch))
    trees = {request.row: request.search.expand(drafts[request.sequence], max_width) for request in batch}
    scores = verifier.score(trees)
    for request in batch:
        if not request.row.overflowed:
            verifier.keep(request.row, request.search.advance(scores[request.row]))
    planner.learn()


def remove(verifier: Engine, request: Request) -> None:
    verifier.remove(request.row)
    for drafter in request.drafters:
        drafter.remove(request.sequence)
