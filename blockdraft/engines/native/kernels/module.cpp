// The Python module. `_kernels.pyi` describes it.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#ifdef __linux__
#include <sys/auxv.h>
#endif
#ifdef CAN_ASSEMBLE_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#endif

#include "drafts.h"

namespace blockdraft {
namespace {

#ifdef CAN_ASSEMBLE_AMX
// Linux lets a process use AMX's registers only once it has asked. A sandbox or an old kernel refuses.
bool may_use_amx() {
    constexpr long kRequestPermission = 0x1023, kTileData = 18;
    constexpr unsigned kAmxInt8 = 1U << 25;
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAmxInt8) &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Those that this processor has, the fastest first.
std::vector<const Kernels*> supported() {
    std::vector<const Kernels*> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        found.push_back(&kAvx512);
#ifdef CAN_ASSEMBLE_AMX
    if (!found.empty() && may_use_amx()) found.insert(found.begin(), &kAmx);
#endif
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2);
#elif defined(__aarch64__)
#ifdef __ARM_FEATURE_DOTPROD  // Every Mac has it.
    found.push_back(&kNeonDotprod);
#elif defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&kNeonDotprod);
#endif
    found.push_back(&kNeon);
#endif
    found.push_back(&kPortable);
    return found;
}

void define(nb::module_& module) {
    using namespace nb::literals;
    nb::set_leak_warnings(false);  // a Generator need not be closed before exit
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : supported()) names.emplace_back(kernels->name);
        return names;
    });
    module.attr("LONG_SOURCE") = kLongSource;
    nb::class_<Pool>(module, "Pool").def(nb::init<Size>());
    nb::class_<Row>(module, "Row")
        .def("__init__",
             [](Row* row, std::vector<Size> source_ids) {
                 require(std::ranges::all_of(source_ids, [](Size id) { return id >= 0; }),
                         "a token is negative");
                 new (row) Row{std::move(source_ids), {}, {}};
             })
        .def("move_slots", move_slots);
    const auto none = nb::none();
    nb::class_<Program>(module, "Program")
        .def(
            "__init__",
            [](Program* program, std::shared_ptr<Pool> pool, const std::string& instruction_set,
               std::optional<int> bits, bool screens) {
                const auto sets = supported();
                const auto chosen = std::ranges::find(sets, instruction_set, &Kernels::name);
                require(chosen != sets.end() && pool && pool->threads > 0,
                        "the processor lacks this instruction set");
                std::optional<Format> quantised;
                if (bits) quantised = *bits == 4 ? Format::int4 : Format::int8;
                new (program) Program(std::move(pool), **chosen, quantised, screens);
            },
            "pool"_a, "instruction_set"_a, "bits"_a = none, "screens"_a = true)
        .def("maps", &Program::maps)
        .def("lookup", &Program::lookup, "input"_a = kNone, "table"_a, "by_position"_a = false, "scale"_a = 1,
             "skipped_token"_a = kNone, "replaces"_a = false)
        .def("norm", &Program::norm, "input"_a, "norm"_a, "norm_weight"_a, "norm_bias"_a = none,
             "epsilon"_a = 0)
        .def("linear", &Program::linear, "input"_a, "weight"_a, "scales"_a = none, "bias"_a = none,
             "is_rectified"_a = false, "norm"_a = "none", "norm_weight"_a = none, "norm_bias"_a = none,
             "epsilon"_a = 0, "activation"_a = "none", "gate"_a = kNone, "residual"_a = kNone)
        .def("attention", &Program::attention, "input"_a, "is_cross"_a, "layer"_a = kNone, "heads"_a,
             "scale"_a, "relative_bias"_a = none, "alignment_heads"_a = none, "in_int8"_a = false)
        .def("unfold", &Program::unfold, "input"_a, "before"_a, "after"_a)
        .def("timestamps", &Program::timestamps, "weight"_a)
        .def("store", &Program::store, "keys"_a, "values"_a, "layer"_a, "heads"_a, "in_int8"_a = false)
        .def("input", &Program::input, "width"_a)
        .def("output", &Program::output, "input"_a)
        .def("head", &Program::head, "input"_a, "weight"_a, "scales"_a = none, "bias"_a = none, "scale"_a = 1,
             "penalty"_a = 1, "unquantised"_a = none, "gives_probs"_a = false)
        .def("pointer", &Program::pointer, "layer"_a, "shortlist"_a, "slots"_a, "follow_bonus"_a,
             "max_token"_a)
        .def("masks", &Program::masks, "token"_a)
        .def("trim", &Program::trim)
        .def("encode", encode)
        .def("decode", decode)
        .def("draft", draft)
        .def_prop_ro("is_screening",
                     [](const Program& program) {
                         const Head* head = program.final_head();
                         return head && head->packings && head->packings->screens;
                     })
        .def_prop_ro("cross_cache_size",
                     [](const Program& program) {
                         Size size = 0;
                         for (const auto& shape : program.cross_caches)
                             size += 2 * shape.heads * shape.head_size;
                         return size;
                     })
        .def_ro("weight_counts", &Program::weight_counts);
}

}  // namespace
}  // namespace blockdraft

NB_MODULE(_kernels, module) { blockdraft::define(module); }
