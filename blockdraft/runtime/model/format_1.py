"""The adapter for bundles of format 1, whose verifier scores chains only and returns 16 candidates."""

from blockdraft.errors import BundleError
from blockdraft.runtime.model.cached_model import Arrays
from blockdraft.runtime.model.tree import DEFAULT_HEAD, Head, Tree
from blockdraft.runtime.model.verifier import Verifier


class Format1Verifier(Verifier):
    exact_on_branches = False

    def _tree_inputs(self, batch: list[Tree], width: int, capacity: int, head: Head) -> Arrays:
        if head != DEFAULT_HEAD or any(tree.parents != Tree.chain(tree.tokens).parents for tree in batch):
            raise BundleError(
                f"{self._bundle.folder} has bundle format 1, without token trees, log-probabilities, hidden "
                f"states or a choice of candidates. Run: {self._bundle.upgrade_command}"
            )
        for row, tree in zip(self.model.rows, batch, strict=True):
            row.place(tree)
        return {}
