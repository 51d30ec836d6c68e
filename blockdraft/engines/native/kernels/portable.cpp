#include "isa.h"

namespace blockdraft {
namespace {

struct Isa {
    using Floats = float __attribute__((vector_size(16)));
    using Integers = int32_t __attribute__((vector_size(16)));
    using Bits = uint32_t __attribute__((vector_size(16)));
    static constexpr int kLanes = 4, kPanelVectors = 2, kFloatTile = 6, kInt8Tile = 5;
    static constexpr int kLevelOffset = 0, kWeightLimit = 64;  // The sum of two products must fit 16 bits.

    static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
    static Floats load_halves(const void* from) {
        const auto* halves = static_cast<const uint16_t*>(from);
        const Bits bits = {halves[0], halves[1], halves[2], halves[3]};
        return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112F;
    }
    static Integers dot_bytes(Integers sums, int32_t levels, Integers weights) {
        using Words = uint16_t __attribute__((vector_size(16)));
        using Shorts = int16_t __attribute__((vector_size(16)));
        const Words low = (Words)((Shorts)((Words)weights << 8) >> 8), high = (Words)((Shorts)weights >> 8);
        const Words words = (Words)(levels + Integers{});
        const Bits pairs = (Bits)((words & 255) * low + (words >> 8) * high);
        return (Integers)((Bits)sums + (Bits)(((Integers)(pairs << 16) >> 16) + ((Integers)pairs >> 16)));
    }
    static bool any_reach(Floats a, Floats b) {
        const auto above = a >= b;
        return above[0] | above[1] | above[2] | above[3];
    }
};

}  // namespace
}  // namespace blockdraft
#include "kernels.h"

const blockdraft::Kernels blockdraft::kPortable{"portable", narrowest_format, pack, run};
