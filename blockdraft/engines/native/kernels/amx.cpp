// The kernels for AVX-512, with AMX for INT8 products. `setup.py` finds whether the assembler knows AMX.
#ifdef CAN_ASSEMBLE_AMX
#define USES_AMX
#include "avx512.h"

namespace blockdraft {

static void run_with_amx(const std::vector<Step>& steps, const Batch& batch, Threads threads) {
    const BorrowedRegisters borrowed;
    run(steps, batch, threads);
}

const Kernels kAmx{"amx", narrowest_format, pack, run_with_amx};

}  // namespace blockdraft
#endif
