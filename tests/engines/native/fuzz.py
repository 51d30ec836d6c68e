"""Coverage-guided fuzzing of the program loader and the kernels' calls. `test_sanitizers.py` runs it.

An input is read as a series of choices, which write an encoder, a decoder and some calls. Most values are
valid, so that the kernels are reached, and any one may be wrong. The only allowed outcomes are a result
and a refusal.
"""

import os
import random
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import atheris
import msgspec
import numpy as np

from blockdraft.bundle.folder import Bundle, checksum
from blockdraft.bundle.manifest import File
from blockdraft.bundle.program import Program
from blockdraft.engines.native import _kernels
from blockdraft.engines.native.program import ISA_VARIABLE, REFUSALS, NativeGraph
from blockdraft.engines.weights import WeightFile

INPUT_BYTES = 1500
REGION = 1 << 19  # The weight file has a region of this many bytes for each kind of content.
EXTREMES = [0, 1, 2, 3, 5, 64, 1023, 1024, 2**24 - 1, 2**24, 2**31, 2**32, 2**61, 2**62, 2**63 - 1, 2**64]
EXTREMES += [-1, -2, -4, -(2**31), -(2**62), -(2**63)]
FLOATS = [1.0, 0.5, 1e-6, 0.0, -1.0, 1e38, float("inf"), float("nan")]
ZEROS = 5 * REGION
SOURCE_LENGTHS = {}
SIZES = [1, 2, 3, 7, 16, 33, 65]


class Choices:
    """Once the input has run out, every choice is the first, which is valid."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, count):
        return next(self._bytes, 0) % count

    def of(self, options):
        return options[self.below(len(options))]

    def is_wrong(self):
        return next(self._bytes, 0) == 255

    def number(self, valid):
        return self.of([valid - 1, valid + 1, 2 * valid, *EXTREMES]) if self.is_wrong() else valid

    def weight(self, *shape, dtype="float32"):
        dtype = self.of(["float32", "float16", "int8", "int64"]) if self.is_wrong() else dtype
        order = self.of("CF") if dtype == "int8" or self.is_wrong() else "C"
        strides = np.empty(shape, dtype, order).strides
        return {
            "offset": self.number(REGION * (4 if dtype == "int64" else self.below(4))),
            "dtype": dtype,
            "shape": [*map(self.number, shape)],
            "strides": [*map(self.number, strides)],
        }


class Writer:
    """Writes a program whose values mostly have the widths that their users expect."""

    def __init__(self, choose):
        self.choose, self.operations, self.widths = choose, [], []

    def add(self, kind, value_width, **arguments):
        choose = self.choose
        if choose.is_wrong():
            del arguments[choose.of([*arguments])]
        given = {
            name: choose.number(value) if type(value) is int else value
            for name, value in arguments.items()
            if value is not None
        }
        copies = choose.below(3) if choose.is_wrong() else 1
        self.operations += [{"kind": kind, "arguments": given}] * copies
        self.widths += [value_width] * (kind not in ("masks", "pointer", "timestamps"))
        return len(self.widths) - 1

    def value(self, width=None):
        fitting = [index for index, own in enumerate(self.widths) if own and width in (None, own)]
        return self.choose.of(fitting[::-1] or [None])

    def lookup(self, rows, width, source=None, *, by_position=False):
        choose = self.choose
        table = choose.weight(rows, width, dtype=choose.of(["float32", "float16"]))
        rules = {"skipped_token": choose.of([None, 1]), "replaces": choose.of([False, True])}
        self.add("lookup", width, input=source, table=table, by_position=by_position, **rules)

    def norm(self, width):
        choose = self.choose
        return {
            "norm": choose.of(["none", "other"] if choose.is_wrong() else ["rms", "layer", "affine"]),
            "norm_weight": choose.weight(width),
            "norm_bias": choose.of([None, choose.weight(width)]),
            "epsilon": choose.of(FLOATS),
        }

    def projection(self, outputs):
        choose, source = self.choose, self.value()
        dtype = choose.of(["float32", "int8"])
        return {
            "input": source,
            "weight": choose.weight(outputs, self.widths[source], dtype=dtype),
            "scales": choose.weight(outputs) if dtype == "int8" else None,
            "bias": choose.of([None, choose.weight(outputs)]),
        }

    def linear(self, width):
        choose, arguments = self.choose, self.projection(width)
        if choose.below(2):
            arguments |= self.norm(self.widths[arguments["input"]])
        arguments |= {name: choose.of([None, self.value(width)]) for name in ("gate", "residual")}
        activation = choose.of(["none", "relu", "gelu", "gelu_tanh", "silu"])
        return self.add("linear", width, activation=activation, is_rectified=not choose.below(3), **arguments)

    def attention(self, layer, heads, size, *, is_cross):
        choose, source = self.choose, self.linear(heads * size * (1 if is_cross else 3))
        bias = choose.of([None, choose.weight(heads, 2 * choose.below(9) + 1)])
        shape = {"layer": layer, "heads": heads, "is_cross": is_cross, "relative_bias": bias}
        if not bias and (is_cross or layer is None or choose.is_wrong()):
            shape["in_int8"] = choose.of([False, True])
        if is_cross and choose.below(2):
            shape["alignment_heads"] = choose.weight(1, dtype="int64") | {"offset": choose.number(ZEROS)}
        self.add("attention", heads * size, input=source, scale=choose.of(FLOATS), **shape)

    def body(self, cache_layers, cross):
        choose = self.choose
        for _ in range(choose.below(5)):
            source = self.value()
            match choose.below(7):
                case 0:
                    self.linear(choose.of(SIZES))
                case 1:
                    self.add("norm", self.widths[source], input=source, **self.norm(self.widths[source]))
                case 2:
                    self.lookup(choose.of(SIZES), self.widths[source], source, by_position=True)
                case 3 if cross:
                    self.attention(0, *cross, is_cross=True)
                case 4:
                    self.add("masks", 0, token=choose.below(4))
                case 5:
                    before, after = (choose.below(self.widths[source] + 1) for _ in range(2))
                    self.add(
                        "unfold",
                        before + self.widths[source] + after,
                        input=source,
                        before=before,
                        after=after,
                    )
                case _:
                    heads, size = choose.of([1, 2]), choose.of(SIZES)
                    self.attention(choose.of(cache_layers), heads, size, is_cross=False)

    def load(self):
        program = msgspec.convert({"inputs": {}, "outputs": {}, "operations": self.operations}, Program)
        graph = NativeGraph(program, WeightFile(BUNDLE, WEIGHTS), self.choose.of(POOLS))
        return graph.in_bits(bits) if (bits := self.choose.of([0, 4, 0, 8, 0])) else graph.program


def tensor(choose, shape, dtype, limit=2):
    shape = [max(size + choose.of([-1, 1, -size]), 0) if choose.is_wrong() else size for size in shape]
    array = np.zeros(shape, choose.of([np.int32, np.float64]) if choose.is_wrong() else dtype)
    for index in range(min(array.size, 4)):
        array.flat[index] = np.int64(min(choose.number(choose.below(limit)), 2**31 - 1))
    if not choose.is_wrong():
        return array
    misaligned = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
    return choose.of([misaligned, array.T, array[..., ::-1], array[0:1], array[None], None])


def encoder_call(choose, vocabulary, cross, hidden):
    """Load an encoder. Return a function that runs it, and that fills both kinds of cross-attention cache."""
    writer, widths = Writer(choose), {}
    if choose.below(4) == 1:
        widths["verifier_states"] = hidden
        writer.add("input", hidden, width=hidden)
    else:
        writer.lookup(vocabulary, choose.of(SIZES))
    writer.body([None], None)
    for layer, (heads, size) in enumerate([cross, (1, hidden)]):
        keys = writer.linear(heads * size)
        writer.add(
            "store",
            0,
            keys=keys,
            values=writer.value(heads * size),
            layer=layer,
            heads=heads,
            in_int8=choose.below(8) == 1,
        )
    if choose.below(2):
        widths["encoder_states"] = writer.widths[source := writer.value()]
        writer.add("output", 0, input=source)
    program = writer.load()

    def encode(rows, tokens):
        program.encode(rows, {name: tensor(choose, [1, tokens, size], "f") for name, size in widths.items()})

    return encode


def decoder_call(choose, vocabulary, cross, hidden):
    writer, kind = Writer(choose), choose.of(["logits", "probs", "pointer"])
    writer.lookup(vocabulary, choose.of(SIZES))
    writer.body([0, 1, None], cross)
    source = writer.linear(hidden)
    head = writer.projection(vocabulary) | {"input": source}
    head["weight"] = choose.weight(vocabulary, hidden, dtype="int8" if head["scales"] else "float32")
    fine = choose.of([None, choose.weight(vocabulary, hidden, dtype=choose.of(["float16", "float32"]))])
    writer.add("head", 0, unquantised=fine, gives_probs=kind != "logits", penalty=choose.of(FLOATS), **head)
    if kind == "pointer":
        lists = {"shortlist": vocabulary, "slots": choose.of(SIZES)}
        lists = {name: choose.weight(size, dtype="int64") for name, size in lists.items()}
        writer.add("pointer", 0, layer=1, follow_bonus=choose.of(FLOATS), max_token=vocabulary - 1, **lists)
    timestamps = min(choose.of([0, 1, 33]), vocabulary) * (kind == "logits")
    if timestamps:
        writer.add("timestamps", 0, weight=choose.weight(timestamps, hidden))
    program = writer.load()

    def decode(rows, lengths):
        count, columns, best = len(rows), choose.of([1, 2, 7, 13, 50]), choose.of([1, 4, 20])
        blocks = [ids(choose, choose.of([columns, 1]), vocabulary) for _ in rows]
        starts = [choose.number(choose.of([lengths[row], lengths[row] // 2])) for row in rows]
        paths = [tree(choose, *pair) for pair in zip(starts, map(len, blocks), strict=True)]
        if not choose.below(4):
            rules = choose.of([None, lambda path, ids, probs: [(choose.number(1), choose.of(FLOATS))] * 2])
            plans = [
                ([0] * lengths[row] + block, start, choose.below(5), choose.number(0), True, [2], rules)
                for row, block, start in zip(rows, blocks, starts, strict=True)
            ]
            acceptances = [tuple(choose.of(FLOATS) for _ in range(3))]
            program.draft(rows, plans, acceptances, choose.number(best), vocabulary, choose.of(FLOATS))
        given = {"reads": 1, "banned": 3, "penalised": 2, "named_ids": 2}
        inputs = {
            name: tensor(choose, [count, columns, size], np.int64, 1 if name == "reads" else vocabulary)
            for name, size in given.items()
            if choose.below(2)
        }
        inputs |= {"wanted": tensor(choose, [count, 2], np.int64)} if choose.below(2) else {}
        if choose.below(2):
            first = vocabulary - timestamps
            bounds = [
                choose.number(bound) % 2**63 for bound in (choose.below(first + 1), first, first, vocabulary)
            ]
            inputs["allowed_ranges"] = np.tile(bounds, (count, columns, 1))
        optional = {"log_sum_exp": 1, "hidden_states": hidden, "logits": vocabulary}
        wanted = {name: size for name, size in optional.items() if choose.below(2)}
        wanted |= {"alignment": SOURCE_LENGTHS.get(rows[0], 1)} if count == 1 and choose.below(2) else {}
        wanted["best_scores" if kind == "logits" else "best_chances"] = best
        wanted |= {"named_logits": 2} if "named_ids" in inputs else {}
        outputs = {name: tensor(choose, [count, columns, size], "f") for name, size in wanted.items()}
        outputs["best_ids"] = tensor(choose, [count, columns, best], np.int64)
        program.decode(rows, blocks, starts, paths, inputs, outputs)
        for row, start, block in zip(rows, starts, blocks, strict=True):
            lengths[row] = start + len(block)

    return decode


def ids(choose, count, vocabulary):
    chosen = [choose.number(choose.below(vocabulary)) for _ in range(3)]
    return (chosen * count)[: 0 if choose.is_wrong() else count]


def tree(choose, start, count):
    """Return each token's visible slots as bytes, or nothing for a chain."""
    if not choose.below(2) or not 0 <= start < 1000:
        return []
    paths = [2 ** (start + 1) - 1]
    for node in range(1, count + choose.is_wrong()):
        paths.append(choose.of(paths[::-1]) | 1 << start + node)
    if choose.is_wrong():
        paths[-1] = choose.of([0, 1 << start + count, 1 << 4000, choose.below(256)])
    return [path.to_bytes(path.bit_length() // 8 + 1, "little") for path in paths]


def run_one(data):
    choose = Choices(data)
    os.environ[ISA_VARIABLE] = choose.of(_kernels.instruction_sets())
    vocabulary, hidden = choose.of([5, 33, 1, 513, 1100, 4100]), choose.of(SIZES)
    cross = choose.of([1, 3]), choose.of(SIZES)
    outcome = "refused at load"
    with suppress(*REFUSALS):
        # A second decoder meets the caches that the first has written.
        encode = encoder_call(choose, vocabulary, cross, hidden)
        decoders = [decoder_call(choose, vocabulary, cross, hidden) for _ in range(choose.of([1, 1, 2]))]
        sources = [
            ids(choose, choose.of([*SIZES, 130, 130, 1200]), vocabulary) for _ in range(choose.of([1, 2, 3]))
        ]
        outcome = "refused in a call"
        rows = [_kernels.Row(source) for source in sources]
        SOURCE_LENGTHS.clear()
        SOURCE_LENGTHS.update(zip(rows, map(len, sources), strict=True))
        encode(rows, sum(map(len, sources)))
        lengths = dict.fromkeys(rows, 0)
        for _ in range(1 + choose.below(4)):
            with suppress(*REFUSALS):  # A refusal must leave the rows safe for the next call.
                odd = [[], rows * 2, [None], [_kernels.Row([0])]]
                if choose.is_wrong():
                    choose.of(decoders)(batch := choose.of(odd), dict.fromkeys(batch, 0))
                choose.of(decoders)(rows[choose.below(len(rows)) :], lengths)
                outcome = "decoded"
                if (length := lengths[row := choose.of(rows)]) > 1:
                    row.move_slots([(choose.number(length - 1), choose.number(choose.below(length - 1)))])
    OUTCOMES[outcome] += 1
    if OUTCOMES.total() % 100 == 0:
        Path("outcomes.json").write_bytes(msgspec.json.encode(OUTCOMES))


def write_weights():
    """The regions hold FP32, values that BF16 and FP16 hold exactly, arbitrary bits, ids and zeros."""
    rng, path = np.random.default_rng(0), Path("weights.bin")
    normal = rng.standard_normal(REGION // 4, np.float32)
    exact = [normal.view(np.uint32) & 0xFFFF0000, normal.astype(np.float16).astype(np.float32)]
    tokens = rng.choice([*range(8), 600, -1, 2**62, -(2**63)], REGION // 8)
    path.write_bytes(b"".join([normal, *exact, rng.bytes(REGION), tokens, bytes(64)]))
    return File(path.name, path.stat().st_size, checksum(path))


if __name__ == "__main__":
    BUNDLE, WEIGHTS, OUTCOMES = Bundle(Path(), None), write_weights(), Counter()
    POOLS = [_kernels.Pool(1), _kernels.Pool(2)]
    tempfile.tempdir = "missing"  # Weights then stay on the heap, where the sanitizer sees an overrun.
    for function in (WeightFile._extent, WeightFile.array, NativeGraph._build, NativeGraph._arguments):
        atheris.instrument_func(function)
    Path("corpus").mkdir()
    for seed in range(50):
        Path(f"corpus/{seed}").write_bytes(random.Random(seed).randbytes(INPUT_BYTES))
    print(_kernels.__file__, flush=True)
    atheris.Setup([*sys.argv, f"-max_len={INPUT_BYTES}", "-len_control=0", "corpus"], run_one)
    atheris.Fuzz()
