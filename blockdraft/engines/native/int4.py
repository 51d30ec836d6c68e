"""The verifier's decoder in 4 bits, which is packed in the background when it is first wanted."""

import logging
import threading
from contextlib import suppress

from blockdraft.engines.drafts import Acceptance, DraftPlan, GrownDraft
from blockdraft.engines.native.costs import int4_price, roofline
from blockdraft.engines.native.program import NativeGraph, call
from blockdraft.engines.rows import Row
from blockdraft.errors import ClosedError, summarise

logger = logging.getLogger(__name__)

_BITS = 4
_CANDIDATES = 4
_TEMPERATURE = 0.25  # This is about the error in a logit, so a probability is that of being the best.
_PACKED_AT_ONCE = 1 << 22  # So few weights take less time to pack than a request does.


class Int4Decoder:
    """Its head picks a shortlist for each token, which is then scored with the verifier's own weights."""

    def __init__(self, decoder: NativeGraph, vocabulary: int) -> None:
        self._decoder, self._vocabulary, self._roofline = decoder, vocabulary, roofline(decoder)
        self._packer: threading.Thread | None = None
        self._has_failed = False

    def price(self, rows: int, source_tokens: int) -> float:
        return int4_price(self._decoder, self._roofline, rows, source_tokens)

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

    def grow(
        self, rows: list[Row], plans: list[DraftPlan], acceptances: list[Acceptance]
    ) -> list[GrownDraft]:
        self._wait()
        program, caches = call(self._decoder.in_bits, _BITS), [row.cache for row in rows]
        grown = call(program.draft, caches, plans, acceptances, _CANDIDATES, self._vocabulary, _TEMPERATURE)
        return list(map(GrownDraft._make, grown))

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
