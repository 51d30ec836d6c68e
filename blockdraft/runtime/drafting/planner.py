"""At each step: give every sequence a budget, ask its drafters, and let the budget choose what to verify."""

from collections import defaultdict
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from blockdraft.bundle.manifest import Costs
from blockdraft.engines.base import Capabilities
from blockdraft.engines.rows import Tree
from blockdraft.runtime.drafting.base import Proposer
from blockdraft.runtime.drafting.budgets import AdaptiveBudget, Budget, FixedBudget, PlannerStats
from blockdraft.runtime.drafting.prices import CostModel
from blockdraft.runtime.search.sequence import Sequence


class Planner:
    def __init__(self, costs: Costs, relaxed_costs: Costs | None, capabilities: Capabilities) -> None:
        self.use_costs(costs, relaxed_costs)
        self._branching, self._skips_padding = capabilities.exact_on_branches, capabilities.skips_padding
        self._stats = PlannerStats()
        self._private_stats: WeakKeyDictionary[Sequence, PlannerStats] = WeakKeyDictionary()
        self._budgets: list[Budget] = []

    def use_costs(self, costs: Costs, relaxed_costs: Costs | None = None) -> None:
        self.costs, self._relaxed_prices = CostModel(costs), CostModel(relaxed_costs or costs).prices(1)

    def propose(self, batch: Mapping[Sequence, list[Proposer]]) -> dict[Sequence, Tree]:
        """Return a tree of drafted tokens for each sequence, whose root is its last token."""
        if not any(batch.values()):
            self._budgets = []
            return {sequence: Tree.chain(sequence.tokens[-1:]) for sequence in batch}
        budget_of, served = self._assign_budgets(batch), defaultdict[Proposer, list[Sequence]](list)
        for sequence, drafters in batch.items():
            for drafter in drafters if sequence.draft_room else ():
                served[drafter].append(sequence)
        for drafter, sequences in served.items():
            asks = [budget_of[sequence].ask(drafter, sequence) for sequence in sequences]
            limits = [min(limit, seq.draft_room) for seq, (limit, _) in zip(sequences, asks, strict=True)]
            drafts = drafter.draft(sequences, limits, [estimate for _, estimate in asks])
            for sequence, draft in zip(sequences, drafts, strict=True):
                budget_of[sequence].drafts[sequence][drafter] = draft
        trees: dict[Sequence, Tree] = {}
        for budget in self._budgets:
            widths = (max(len(tree.tokens), int(seq.options.num_beams)) for seq, tree in trees.items())
            trees |= budget.select(max(widths, default=1) - 1 if budget.stats is self._stats else 0)
        return trees

    def learn(self) -> None:
        """Call this once the sequences have been extended by the pass that followed `propose`."""
        for budget in self._budgets:
            budget.learn()
        self._budgets = []

    def _assign_budgets(self, batch: Mapping[Sequence, list[Proposer]]) -> dict[Sequence, Budget]:
        private, budget_of = [], dict[Sequence, Budget]()
        source_tokens = sum(sequence.row.source.length for sequence in batch)
        prices = self.costs.prices(len(batch))._replace(rows=len(batch), source_tokens=source_tokens)
        self._stats.rows = len(batch)
        fixed = FixedBudget(self._stats, prices, self._branching)
        shared = AdaptiveBudget(
            self._stats, prices, self._branching, rows=len(batch), skips_padding=self._skips_padding
        )
        for sequence, drafters in batch.items():
            if (
                sequence.options.block_size is not None
                or not drafters
                or sequence.generated < len(sequence.rules.prefix)
            ):
                budget_of[sequence] = fixed
            elif sequence.options.beta == 1:
                budget_of[sequence] = shared
            else:  # A relaxed output depends on its drafts, so it gets a chain, planned as if it were alone.
                stats = self._private_stats.setdefault(sequence, PlannerStats(warmed_up=True))
                private.append(AdaptiveBudget(stats, self._relaxed_prices, branching=False))
                budget_of[sequence] = private[-1]
            budget_of[sequence].add(sequence, drafters)
        # The shared budget goes last, to use the width that the others have paid for.
        self._budgets = [budget for budget in (fixed, *private, shared) if budget.drafts]
        return budget_of
