#ifdef __aarch64__
#include "neon.h"

namespace blockdraft {
using Isa = Neon;
}
#include "kernels.h"

const blockdraft::Kernels blockdraft::kNeon{"neon", narrowest_format, pack, run};
#endif
