"""The fused engine's estimates of its own costs, from the bytes that a run reads and its products."""

from blockdraft.engines.costs import Roofline
from blockdraft.engines.native.program import NativeGraph

# A token's cost with weights of 16 bits, and of 8. Arm's are estimates, from its counts of instructions.
_TOKEN_COSTS = {
    "amx": (0.12, 0.102),
    "avx512": (0.12, 0.102),
    "avx2": (0.18, 0.153),
    "neon-dotprod": (0.27, 0.13),
    "neon": (0.27, 0.35),
    "portable": (0.6, 0.51),
}
_RUN_OVERHEAD_BYTES = 12e6  # Besides its weights and caches, a run takes as long as reading this many bytes.
_INT4_BYTES = 0.56  # A 4-bit weight takes as long to read and unpack as this many bytes.
_INT4_TOKEN = 1.5  # It takes so many times as long as an INT8 weight to multiply by.


def roofline(decoder: NativeGraph) -> Roofline:
    in_16_bits, in_int8 = _TOKEN_COSTS[decoder.instruction_set]
    floats = decoder.weight_count - decoder.integer_count
    weight_bytes = decoder.weight_bytes / decoder.weight_count
    token = (decoder.integer_count * in_int8 + floats * 2 * in_16_bits) / decoder.weight_bytes
    return Roofline(0.02, token, 0.35, row=0.08 / weight_bytes, drafter_run=0.04 / weight_bytes)


def int4_price(decoder: NativeGraph, verifier: Roofline, rows: int, source_tokens: int) -> float:
    """Return the time of a 4-bit run, in plain passes. It reads the cache of a long source in INT8."""
    from blockdraft.engines.native._kernels import LONG_SOURCE

    int8_cache = source_tokens * decoder.program.cross_cache_size
    cache = int8_cache if decoder.has_int8_cache else 4 * int8_cache
    token = _INT4_TOKEN * _TOKEN_COSTS[decoder.instruction_set][1]
    own = decoder.weight_count * max(_INT4_BYTES, verifier.fixed * _INT4_BYTES + rows * token)
    full = decoder.weight_bytes * verifier._replace(row=0).time(rows, 1)
    own_cache = int8_cache if source_tokens >= rows * LONG_SOURCE else cache
    return (_RUN_OVERHEAD_BYTES + own_cache + own) / (_RUN_OVERHEAD_BYTES + cache + full)
