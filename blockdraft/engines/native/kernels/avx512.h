// The trait for AVX-512 with VNNI, and the kernels compiled for it.
#pragma once

#include <immintrin.h>

#include "isa.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace blockdraft {
namespace {  // NOLINT(cert-dcl59-cpp): each instruction set needs a copy of its own

struct Isa {
    using Integers = __m512i;
    static constexpr int kLanes = 16, kPanelVectors = 2, kFloatTile = 12, kInt8Tile = 12;
    static constexpr int kLevelOffset = 0, kWeightLimit = 127;

    static __m512 fma(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }
    static __m512 load_halves(const void* from) {
        return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
    }
    static Integers dot_bytes(Integers sums, int32_t levels, Integers weights) {
        return _mm512_dpbusd_epi32(sums, _mm512_set1_epi32(levels), weights);
    }
    static bool any_reach(__m512 a, __m512 b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
};

}  // namespace
}  // namespace blockdraft
#include "kernels.h"
END_TARGET
