"""An encoder, a decoder, and the KV cache that is bound between them: a verifier, or a drafter."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockdraft.bundle import tensors
from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Graphs
from blockdraft.engines.backends import open_engine
from blockdraft.engines.base import Buffers, Engine
from blockdraft.runtime.cache import KVBuffers

FIRST_CAPACITY = 32  # doubled as needed, since attention costs what the capacity costs

States = NDArray[np.float32]  # an encoder's output for one source: [source, width]


def open_graphs(bundle: Bundle, graphs: Graphs, threads: int) -> tuple[Engine, Engine]:
    bundle.verified(graphs.weights)
    encoder, decoder = (open_engine(bundle.verified(it), threads) for it in (graphs.encoder, graphs.decoder))
    return encoder, decoder


class CachedModel:
    """The graphs say which buffers they need. Each is given only the inputs that it declares."""

    def __init__(self, encoder: Engine, decoder: Engine) -> None:
        self.encoder, self.decoder = encoder, decoder
        self.reset()

    def reset(self) -> None:
        """Drop every row, and every buffer with whatever it held."""
        _, heads, _, head_size = self.decoder.inputs[tensors.cross_cache(0)[1]]

        def buffers(*kinds: str) -> KVBuffers:
            names = [name for name in self.decoder.inputs if name.startswith(kinds)]
            length_axes = {name: 3 if name.startswith(tensors.CROSS_KEY) else 2 for name in names}
            return KVBuffers(length_axes, heads, head_size)

        self._cross = buffers(tensors.CROSS_KEY, tensors.CROSS_VALUE)
        self._own = buffers(tensors.SELF_KEY, tensors.SELF_VALUE)
        self._sources: list[list[int]] = []
        self._unbind()

    def add(self, sources: list[list[int]], given: list[States | None] | None = None) -> list[States | None]:
        """Encode sources into new rows, after the live ones. A drafter is `given` the verifier's states."""
        live = len(self._sources)
        self._sources += sources
        rows, longest = len(self._sources), max(map(len, self._sources))
        self._unbind()
        # Resizing copies the live rows, so a little padding is worth keeping.
        if not live or rows > self._cross.rows or not longest <= self._cross.length <= 1.25 * longest:
            self._cross.resize(rows, longest, live)
        if not live or rows > self._own.rows:
            self._own.resize(rows, self._own.length if live else FIRST_CAPACITY, live)
        return [self._encode(row, given[row - live] if given else None) for row in range(live, rows)]

    def remove(self, row: int, *, failed: bool = False) -> None:
        """Free a row. The last row takes its place."""
        last = len(self._sources) - 1
        for buffers in (self._cross, self._own):
            if row != last:
                buffers.move(last, row)
            elif failed:
                buffers.wipe(row)
        self._sources[row] = self._sources[last]
        self._sources.pop()
        self._unbind()

    def run(self, blocks: list[list[int]], positions: list[int], inputs: Buffers, outputs: Buffers) -> None:
        """Write each row's block into the cache at its position, and fill `outputs`."""
        tokens = padded(blocks)
        self._reserve(max(positions) + tokens.shape[1])
        if not self._cache_bound:
            self._bind_cache(len(blocks))
        inputs = {tensors.TOKENS: tokens, tensors.POSITIONS: np.array(positions, np.int64), **inputs}
        self.decoder.bind(_declared(self.decoder, inputs), outputs)
        self.decoder.run()

    def _encode(self, row: int, given: States | None) -> States | None:
        """Each source is encoded alone: on a CPU that costs about as much a token, and none is padding."""
        source = self._sources[row]
        window = self._cross.window(row, len(source))
        outputs = {
            name: it if it.flags.c_contiguous else np.empty(it.shape, it.dtype) for name, it in window.items()
        }
        if shape := self.encoder.outputs.get(tensors.ENCODER_STATES):
            outputs[tensors.ENCODER_STATES] = np.empty((1, len(source), shape[-1]), np.float32)
        inputs = source_inputs([source]) | ({} if given is None else {tensors.VERIFIER_STATES: given[None]})
        self.encoder.bind(_declared(self.encoder, inputs), outputs)
        self.encoder.run()
        self.encoder.unbind()
        for name, target in window.items():
            if outputs[name] is not target:
                target[...] = outputs[name]
        return outputs[tensors.ENCODER_STATES][0] if shape else None

    def _reserve(self, length: int) -> None:
        """Backends differ on writes past the cache, and some are silent, so none may happen."""
        capacity = self._own.length
        while capacity < length:
            capacity *= 2
        if capacity != self._own.length:
            self._unbind()
            self._own.resize(self._own.rows, capacity, len(self._sources))

    def _bind_cache(self, rows: int) -> None:
        own = {name: array[:rows] for name, array in self._own.arrays.items()}
        cross = {name: array[:rows] for name, array in self._cross.arrays.items()}
        sources = _declared(self.decoder, source_inputs(self._sources, self._cross.length))
        self.decoder.bind(
            {**own, **cross, **sources}, {tensors.updated(name): it for name, it in own.items()}
        )
        self._cache_bound = True

    def _unbind(self) -> None:
        self.decoder.unbind()
        self._cache_bound = False


def padded(rows: list[list[int]], width: int | None = None) -> NDArray[np.int64]:
    """Short rows repeat their last item, which is always a valid id or index."""
    width = width or max(map(len, rows))
    return np.array([row + row[-1:] * (width - len(row)) for row in rows], np.int64)


def source_inputs(sources: list[list[int]], width: int | None = None) -> dict[str, NDArray[Any]]:
    lengths = np.array([len(source) for source in sources], np.int64)
    return {tensors.SOURCE_IDS: padded(sources, width), tensors.SOURCE_LENGTHS: lengths}


def _declared(engine: Engine, inputs: Buffers) -> Buffers:
    return {name: buffer for name, buffer in inputs.items() if name in engine.inputs}
