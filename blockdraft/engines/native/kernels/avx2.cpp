#ifdef __x86_64__
#include <immintrin.h>

#include "isa.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace blockdraft {
namespace {

struct Isa {
    using Integers = __m256i;
    static constexpr int kLanes = 8, kPanelVectors = 2, kFloatTile = 6, kInt8Tile = 5;
    static constexpr int kLevelOffset = 0, kWeightLimit = 64;  // The sum of two products must fit 16 bits.

    static __m256 fma(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }
    static __m256 load_halves(const void* from) {
        return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
    }
    static Integers dot_bytes(Integers sums, int32_t levels, Integers weights) {
        const Integers pairs = _mm256_maddubs_epi16(_mm256_set1_epi32(levels), weights);
        return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    }
    static bool any_reach(__m256 a, __m256 b) { return _mm256_movemask_ps((__m256)(a >= b)); }
};

}  // namespace
}  // namespace blockdraft
#include "kernels.h"
END_TARGET

const blockdraft::Kernels blockdraft::kAvx2{"avx2", narrowest_format, pack, run};
#endif
