"""Which work is replayed from a CUDA graph: what is used again, up to a bound."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Hashable

from blockdraft.engines.gpu.cuda import Device
from blockdraft.engines.gpu.graph import CudaGraph, DeviceGraph, Work
from blockdraft.errors import EngineError

logger = logging.getLogger(__name__)

MAX_GRAPHS = 96  # This bounds all engines together. Each graph holds one or two TensorRT contexts.
_USES_TO_CAPTURE = 2
_USES_TO_EVICT = 32  # capturing is expensive, so rare shapes must not push each other out


class GraphCache:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._graphs = OrderedDict[Hashable, CudaGraph]()  # the least recently used first
        self._uses = Counter[Hashable]()  # This counts work that has no graph. Buckets keep the keys few.
        self._uncapturable: set[DeviceGraph] = set()
        self.captures = True
        self.replayed_runs = self.uncaptured_runs = 0
        device.on_close(self.clear)

    def run(self, engine: DeviceGraph, key: Hashable, work: Work, runs: int = 1) -> None:
        """Queue `work`, which runs the engine so many times. Equal keys stand for the same work."""
        if (graph := self._graphs.get(key)) is not None:
            self._graphs.move_to_end(key)
            graph.launch()
            self.replayed_runs += runs
            return None
        self._uses[key] += 1
        self.uncaptured_runs += runs
        is_full = len(self._graphs) >= MAX_GRAPHS
        is_rare = self._uses[key] < (_USES_TO_EVICT if is_full else _USES_TO_CAPTURE)
        if is_rare or not self.captures or engine in self._uncapturable:
            return engine.run(work)
        if is_full:
            self._device.synchronise()
            self._graphs.popitem(last=False)[1].destroy()
        try:
            self._graphs[key] = engine.capture(work)
            del self._uses[key]
        except EngineError as error:
            engine.run(work)  # which raises again, unless it was the capture that failed
            if not self._uncapturable:
                logger.warning("A CUDA graph could not be captured, so decoding is slower. %s", str(error))
            self._uncapturable.add(engine)

    def clear(self) -> None:
        """The stream must be idle."""
        while self._graphs:
            self._graphs.popitem()[1].destroy()
