// What every 64-bit Arm processor has.
#pragma once

#include <arm_neon.h>

#include "isa.h"

namespace blockdraft {

struct Neon {
    using Integers = int32x4_t;
    // A vector is narrow, so it takes four sums to hide an FMA's latency when there is one token.
    static constexpr int kLanes = 4, kPanelVectors = 4, kFloatTile = 6, kInt8Tile = 6;
    static constexpr int kLevelOffset = 128, kWeightLimit = 127;

    static float32x4_t fma(float32x4_t a, float32x4_t b, float32x4_t c) { return vfmaq_f32(c, a, b); }
    static float32x4_t load_halves(const void* from) {
        return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(static_cast<const uint16_t*>(from))));
    }
    static Integers dot_bytes(Integers sums, int32_t levels, Integers weights) {
        const int8x16_t a = vreinterpretq_s8_s32(vdupq_n_s32(levels)), b = vreinterpretq_s8_s32(weights);
        return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
    }
    static bool any_reach(float32x4_t a, float32x4_t b) { return vmaxvq_u32(vcgeq_f32(a, b)); }
};

}  // namespace blockdraft
