"""Random work for the kernels. It imports no torch, so that it also runs as a script under the sanitizers."""

import contextlib
import mmap
import os
import random
import sys
from unittest.mock import patch

import msgspec
import numpy as np

from blockdraft import Generator, Options
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.program import Programs
from blockdraft.engines.native import _kernels
from blockdraft.engines.native.program import ISA_VARIABLE, NativeGraph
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


def damage(program, rng):
    """Changes one operation, as a bundle that was edited and given new checksums might."""
    operations = program["operations"]
    arguments = (operation := rng.choice(operations))["arguments"]
    name, number = rng.choice(list(arguments)), rng.choice([-2, -1, 0, 1, 2, 3, 5, 64, 1000, 2**31, 2**62])
    match rng.randrange(6), arguments[name]:
        case 0, _:
            operations.remove(operation)
        case 1, _:
            operations.insert(rng.randrange(len(operations)), operation)
        case 2, _:
            del arguments[name]
        case 3, dict() as weight:
            weight.update(
                rng.choice([{"offset": number}, {"dtype": rng.choice(["float16", "int8", "float32"])}])
            )
        case _, dict() as weight:
            sizes = weight[rng.choice(["shape", "strides"])]
            sizes[rng.randrange(len(sizes))] = number
        case _, bool() as flag:
            arguments[name] = not flag
        case _:
            arguments[name] = number


def run_damaged(graphs, folder, instruction_set, seed):
    """Returns whether it ran. The only other outcome is an exception."""
    rng, described = random.Random(seed), msgspec.json.decode((folder / graphs.programs.name).read_bytes())
    if seed:
        damage(described[rng.choice(["encoder", "decoder"])], rng)
    with (folder / graphs.weights.name).open("rb") as stream:
        weights = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    with (
        contextlib.suppress(ValueError, TypeError, OverflowError),
        patch.dict(os.environ, {ISA_VARIABLE: instruction_set}),
    ):
        programs, pool = msgspec.convert(described, Programs), _kernels.Pool(2)
        encoder, decoder = (
            NativeGraph(program, weights, pool) for program in (programs.encoder, programs.decoder)
        )
        tensors, rows = encoder.inputs | encoder.outputs, [_kernels.Row([5] * 40), _kernels.Row([6])]
        states = {
            name: np.zeros((1, 41, tensors[name].width), np.float32) for name in tensors if "states" in name
        }
        encoder.program.encode(rows, states)
        outputs = {
            name: np.zeros((2, 3, 4), tensor.dtype)
            for name, tensor in decoder.outputs.items()
            if "best" in name
        }
        decoder.program.decode(rows, [[1, 2, 3], [4]], [0, 0], [], {}, outputs)
        return True
    return False


def main(bundles):
    for folder in bundles:
        manifest = (bundle := Bundle.open(folder)).manifest
        for instruction_set in _kernels.instruction_sets():
            for precision, graphs in manifest.precisions.items():
                with load(folder, precision, instruction_set) as generator:
                    random_passes(generator.runtime.loop.verifier, 0)
                    for options in (
                        Options(block_size=5, max_new_tokens=9),
                        Options(num_beams=3, max_new_tokens=9),
                    ):
                        assert not any(
                            result.error for result in generator.generate(["The ferry to the", "a"], options)
                        )
                for part in [graphs, *([manifest.drafter.precisions[precision]] if manifest.drafter else [])]:
                    for seed in range(60):
                        run_damaged(part, bundle.folder, instruction_set, f"{seed}{instruction_set}")
    print(_kernels.__file__)


if __name__ == "__main__":
    main(sys.argv[1:])
