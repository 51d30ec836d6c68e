// GCC reports each edge by a call, which libFuzzer does not read. This counts them where it does.
#include <cstdint>

namespace {
__attribute__((used, section("__libfuzzer_extra_counters"))) uint8_t counters[1 << 16];
}

extern "C" void __wrap___sanitizer_cov_trace_pc() {
    const auto address = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
    const auto offset = address - reinterpret_cast<uintptr_t>(&__wrap___sanitizer_cov_trace_pc);
    counters[offset * 0x9E3779B97F4A7C15 >> 48] = 1;
}
