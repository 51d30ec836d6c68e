"""Random work for the kernels. It imports no torch, so that it also runs as a script under the sanitizers."""

import os
import random
import sys
from unittest.mock import patch

from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.engines.native import _kernels
from blockdraft.engines.native.program import ISA_VARIABLE
from blockdraft.engines.rows import CACHED, Head, Row, Source, Tree

EVERYTHING = Head(candidates=20, logprobs=True, hidden_states=True, logits=True)
VOCABULARY = 70  # at least, in every tiny model


def load(bundle, precision, instruction_set, threads=2):
    with patch.dict(os.environ, {ISA_VARIABLE: instruction_set}):
        return Generator.load(bundle, backend="cpu", precision=precision, threads=threads)


def random_ids(rng, count):
    return [rng.randrange(4, VOCABULARY) for _ in range(count)]


def random_tree(rng, size):
    parents = [CACHED] + [rng.choice([node, node, rng.randrange(node + 1)]) for node in range(size - 1)]
    lists = [[random_ids(rng, rng.randrange(4)) for _ in range(size)] for _ in range(2)]
    return Tree(random_ids(rng, size), parents, *lists, named=[random_ids(rng, 2) for _ in range(size)])


def random_passes(verifier, seed):
    """The scores of a few passes over ragged rows, which keep a random branch each time."""
    rng, scored = random.Random(seed), []
    rows = [
        Row(Source.of_ids(random_ids(rng, rng.choice([1, 15, 33, 70, 200]))))
        for _ in range(rng.randint(1, 4))
    ]
    verifier.encode(rows)
    for _ in range(3):
        trees = {row: random_tree(rng, rng.choice([1, 2, 7, 13, 55])) for row in rows}
        scored += map(verifier.score(trees, EVERYTHING).get, rows)
        for row in rows:
            verifier.keep(row, [rng.randrange(len(trees[row].tokens))])
    verifier.reset()
    return scored


def main(bundles):
    for folder in bundles:
        manifest = Bundle.open(folder).manifest
        for instruction_set in _kernels.instruction_sets():
            for precision in manifest.precisions:
                with load(folder, precision, instruction_set) as generator:
                    random_passes(generator.runtime.loop.verifier, 0)
                    for options in (
                        Options(block_size=5, max_new_tokens=9),
                        Options(drafter="int4", block_size=5, max_new_tokens=9),
                        Options(num_beams=3, max_new_tokens=9),
                    ):
                        assert not any(
                            result.error for result in generator.generate(["The ferry to the", "a"], options)
                        )
    print(_kernels.__file__)


if __name__ == "__main__":
    main(sys.argv[1:])
