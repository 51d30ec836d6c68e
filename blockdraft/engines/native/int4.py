"""The verifier's decoder in 4 bits, which is packed in the background when it is first wanted."""

import logging
import threading
from contextlib import suppress

from blockdraft.engines.base import Blocks, ChainLimits, Prediction
from blockdraft.engines.native.program import NativeGraph, call
from blockdraft.errors import ClosedError, summarise

logger = logging.getLogger(__name__)

_BITS = 4
_CANDIDATES = 4
_TEMPERATURE = 0.25  # This is about the error in a logit, so a probability is that of being the best.
_RUN_OVERHEAD_BYTES = 12e6  # Besides its weights, a run takes as long as reading this many bytes.
_PACKED_AT_ONCE = 1 << 22  # So few weights take less time to pack than a request does.


class Int4Decoder:
    """Its head picks a shortlist for each token, which is then scored with the verifier's own weights."""

    def __init__(self, decoder: NativeGraph) -> None:
        self._decoder, self._has_failed = decoder, False
        self._packer: threading.Thread | None = None
        self.price = (_RUN_OVERHEAD_BYTES + decoder.int4_bytes) / (_RUN_OVERHEAD_BYTES + decoder.weight_bytes)

    def is_ready(self) -> bool:
        # A thread that was packing before a fork is not alive after it.
        if not (_BITS in self._decoder.quantised or self._has_failed or self._is_packing()):
            if self._decoder.weight_count < _PACKED_AT_ONCE:
                self._pack()
            else:
                self._packer = threading.Thread(target=self._pack, name="blockdraft-packer", daemon=True)
                with suppress(RuntimeError):  # The system is out of threads for now.
                    self._packer.start()
        return _BITS in self._decoder.quantised

    def prepare(self) -> None:
        self.is_ready()
        self._wait()

    def draft(self, blocks: Blocks, limits: list[ChainLimits], threshold: float) -> list[list[Prediction]]:
        self._wait()
        program, caches = call(self._decoder.in_bits, _BITS), [row.cache for row in blocks.rows]
        return call(
            program.draft, caches, blocks.tokens, blocks.starts, limits, threshold, _CANDIDATES, _TEMPERATURE
        )

    def close(self) -> None:
        self._decoder.is_closed = True
        self._wait()

    def _is_packing(self) -> bool:
        return self._packer is not None and self._packer.is_alive()

    def _wait(self) -> None:
        if self._packer and self._is_packing():
            self._packer.join()

    def _pack(self) -> None:
        try:
            self._decoder.in_bits(_BITS)
        except ClosedError:
            pass
        except (MemoryError, OSError) as error:
            self._has_failed = True
            logger.warning("Decoding without the 4-bit drafter, which is slower: %s", summarise(error))
