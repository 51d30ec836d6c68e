"""Growing drafts from an engine that predicts a whole chain in one call.

The engine only looks ahead. A draft is the same as if each token had been asked for on its own, and another
call is needed only where a rule or a likelier branch leaves the chain.
"""

from collections.abc import Callable

from blockdraft.engines.base import ChainLimits, Prediction
from blockdraft.runtime.drafting.builder import DraftBuilder, grow

Chains = dict[DraftBuilder, list[Prediction]]


def fed_tokens(chain: list[Prediction]) -> list[int]:
    """Return the tokens that the engine fed itself, and so has in its cache."""
    return [ids[0] for ids, _ in chain[:-1]]


def grow_in_chains(
    builders: list[DraftBuilder], run: Callable[[list[DraftBuilder], list[ChainLimits], float], Chains]
) -> None:
    """`run` takes the builders that need a chain, their limits, and the threshold of `Engine.draft`."""
    ahead: Chains = {}  # Each list is what remains of a chain, in reverse.
    expected: dict[DraftBuilder, list[int]] = {}  # The next of those predictions follows this path.

    def predict(growing: list[DraftBuilder]) -> list[Prediction]:
        if lacking := [each for each in growing if not ahead.get(each) or expected[each] != each.path]:
            estimates = {each.estimate for each in lacking if each.estimate}
            threshold = sum(estimate.threshold for estimate in estimates) * len(lacking) / len(growing)
            for builder, chain in run(lacking, [each.chain_limits() for each in lacking], threshold).items():
                ahead[builder] = chain[::-1]
        predictions = [ahead[builder].pop() for builder in growing]
        for builder, (ids, _) in zip(growing, predictions, strict=True):
            expected[builder] = [*builder.path, ids[0]]
        return predictions

    grow(builders, predict)
