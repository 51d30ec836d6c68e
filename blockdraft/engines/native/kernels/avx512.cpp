#ifdef __x86_64__
#include "avx512.h"

const blockdraft::Kernels blockdraft::kAvx512{"avx512", narrowest_format, pack, run};
#endif
