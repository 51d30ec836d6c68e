// The one source of the kernels. It is compiled once for each `Isa`: see `isa.h`.

namespace blockdraft {
namespace {  // NOLINT(cert-dcl59-cpp): each instruction set needs a copy of its own
// clang-format off
#include "simd.h"
#include "product.h"
#include "packing.h"
#include "linear.h"
#include "int8_attention.h"
#include "attention.h"
#include "candidates.h"
#include "screen.h"
#include "head.h"
#include "speech.h"
#include "run.h"
// clang-format on
}  // namespace
}  // namespace blockdraft
