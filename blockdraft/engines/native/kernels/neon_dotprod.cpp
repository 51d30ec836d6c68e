#ifdef __aarch64__
#include "neon.h"

#ifdef __clang__
BEGIN_TARGET("dotprod")
#elif !defined(__ARM_FEATURE_DOTPROD)
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace blockdraft {
namespace {

struct Isa : Neon {
    // This is assembly because Clang before 16 declares the intrinsic only if the whole file may use it.
    static Integers dot_bytes(Integers sums, int32_t levels, Integers weights) {
        asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(std::bit_cast<float>(levels)));
        return sums;
    }
};

}  // namespace
}  // namespace blockdraft
#include "kernels.h"
END_TARGET

const blockdraft::Kernels blockdraft::kNeonDotprod{"neon-dotprod", narrowest_format, pack, run};
#endif
