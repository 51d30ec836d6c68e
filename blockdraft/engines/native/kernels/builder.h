// Building a program from a bundle's operations. Each is checked against those before it, so that a damaged
// bundle is refused here rather than trusted by a kernel.
#pragma once

#include <map>

#include "arrays.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace blockdraft {

using Weights = std::optional<Vector<float>>;

class Program {
  public:
    // With a `quantised` format, every weight is packed in that. INT4 is packed while another program
    // decodes, so it leaves the pool's threads alone.
    Program(std::shared_ptr<Pool> pool, const Kernels& kernels, std::optional<Format> quantised, bool screens)
        : kernels(kernels), pool_(std::move(pool)), quantised_(quantised), screens_(screens) {}

    Threads threads() const { return {pool_->workers(), pool_->threads}; }

    // Tables inside `content` will be read from this file, which it maps, and which stays open as long as it.
    void maps(const Vector<uint8_t>& content, int descriptor) { mappings_.push_back({content, descriptor}); }

    void lookup(Size input, const Array& table, bool by_position, float scale, Size skipped_token,
                bool replaces) {
        const Table rows = kept(table);
        require(rows.format != Format::int8, "an embedding is quantised");
        require(input == kNone || use(input) == rows.columns, "an embedding does not have its input's width");
        if (!by_position) vocabulary = std::min(vocabulary, rows.rows);
        add(Lookup{input, rows, by_position, scale, skipped_token, replaces}, rows.columns);
    }

    void unfold(Size input, Size before, Size after) {
        const Size width = use(input);
        require(0 <= std::min(before, after) && std::max(before, after) <= width && width < kMaxSize / 3,
                "a convolution reaches past its neighbours");
        add(Unfold{input, before, after}, before + width + after);
    }

    void norm(Size input, const std::string& kind, const Weights& weight, const Weights& bias,
              float epsilon) {
        const Size width = use(input);
        require(kind != "none", "a norm has no kind");
        add(Normalise{input, make_norm(kind, weight, bias, epsilon, width)}, width);
    }

    void linear(Size input, const Array& weight, const Weights& scales, const Weights& bias,
                bool is_rectified, const std::string& norm, const Weights& norm_weight,
                const Weights& norm_bias, float epsilon, const std::string& activation, Size gate,
                Size residual) {
        using enum Activation;
        static const std::map<std::string, Activation> kActivations{
            {"none", none}, {"relu", relu}, {"gelu", gelu}, {"gelu_tanh", gelu_tanh}, {"silu", silu}};
        require(kActivations.contains(activation), "an activation is unknown");
        Projection packed = make_projection(use(input), weight, scales, bias);
        packed.norm = make_norm(norm, norm_weight, norm_bias, epsilon, packed.inputs);
        packed.is_rectified = is_rectified;
        pack(packed, as_table(weight), scales, Columns::balanced);
        const Size width = packed.outputs;
        for (const Size other : {gate, residual})
            require(other == kNone || use(other) == width, "a gate or a residual has another width");
        add(Linear{input, gate, residual, kActivations.at(activation), std::move(packed)}, width);
    }

    void attention(Size input, bool is_cross, Size layer, Size heads, float scale,
                   const std::optional<Array>& relative_bias,
                   const std::optional<Vector<int64_t>>& alignment_heads, bool in_int8) {
        const Size parts = is_cross ? 1 : 3, width = use(input) / parts;
        require(heads > 0 && width % heads == 0 && width * parts == use(input),
                "heads do not divide a width");
        require((is_cross ? 0 : kNone) <= layer && layer < kMaxLayers, "a cache layer is out of range");
        const Table bias = relative_bias ? kept(*relative_bias) : Table{};
        require(!bias.data || (bias.format == Format::fp32 && bias.rows == heads && bias.columns % 2),
                "a relative bias does not suit its heads");
        require(!in_int8 || (!bias.data && (is_cross || layer == kNone)),
                "this attention has no form in INT8");
        Attention op{input, is_cross, layer, heads, width / heads, scale, bias, in_int8};
        op.in_int8 |= is_cross && !bias.data && quantised_ == Format::int4;
        if (alignment_heads) op.alignment_heads = listed(*alignment_heads);
        for (const Size head : op.alignment_heads)
            require(is_cross && 0 <= head && head < heads, "an alignment head is out of range");
        alignment_head_count += std::ssize(op.alignment_heads);
        if (layer != kNone) cached = true;
        if (is_cross) cross_caches.push_back({layer, heads, op.head_size, op.in_int8});
        add(op, width);
    }

    void store(Size keys, Size values, Size layer, Size heads, bool in_int8) {
        require(use(keys) == use(values) && heads > 0 && use(keys) % heads == 0,
                "heads do not divide a width");
        require(0 <= layer && layer < kMaxLayers, "a cache layer is out of range");
        add(Store{keys, values, layer, heads, in_int8}, 0);
        stores = true;
    }

    void input(Size width) {
        require(0 < width && width < kMaxSize && !input_width, "the input is declared wrongly");
        add(Input{}, input_width = width);
    }

    void output(Size input) {
        require(!output_width, "there are two outputs");
        output_width = use(input);
        add(Output{input}, 0);
    }

    void head(Size input, const Array& weight, const Weights& scales, const Weights& bias, float scale,
              float penalty, const std::optional<Array>& unquantised, bool gives_probs) {
        Head op{input,   make_projection(use(input), weight, scales, bias), scale,
                penalty, unquantised ? kept(*unquantised) : Table{},        gives_probs};
        Projection& projection = op.projection;
        if (quantised_ && !scales) op.unquantised = kept(weight);
        const Table& fine = op.unquantised;
        require(!fine.data || (fine.format != Format::int8 && fine.rows == projection.outputs &&
                               fine.columns == projection.inputs),
                "the head's two weights differ in shape");
        if (screens_ && !scales && !fine.data && !gives_probs && 0 < penalty && penalty < kInfinity &&
            projection.outputs >= kMinScreened && projection.inputs <= kMaxScreenedWidth) {
            const Table lasting = kept(weight);
            const Threads packers = threads();
            const nb::gil_scoped_release unlocked;
            projection.format = kernels.narrowest_format(lasting, packers);
            op.packings = std::make_shared<HeadPackings>(lasting, projection, kernels.pack, packers);
            weight_counts[size_t(Format::int8)] += projection.inputs * projection.outputs;
        } else {
            pack(projection, located(weight), scales, Columns::equalised);
        }
        add(std::move(op), 0);
    }

    // Gives the head before it the rows of its last tokens, so that it can weigh them together.
    void timestamps(const Array& weight) {
        Head* op = steps.empty() ? nullptr : std::get_if<Head>(&steps.back().operation);
        require(op && !op->gives_probs, "timestamps have no head");
        const Table table = as_table(weight);
        require(table.format == Format::fp32 && table.rows <= op->projection.outputs,
                "timestamps do not suit their head");
        const Threads alone{pool_->workers(), 1};
        op->timestamps = make_projection(op->projection.inputs, weight, {}, {});
        op->timestamps.format = kernels.narrowest_format(table, alone);
        kernels.pack(op->timestamps, table, Columns::unchanged, arena_, alone);
    }

    // Adds the source's positions to the head before it.
    void pointer(Size layer, const Vector<int64_t>& shortlist, const Vector<int64_t>& slots,
                 float follow_bonus, Size max_token) {
        Head* op = steps.empty() ? nullptr : std::get_if<Head>(&steps.back().operation);
        require(op && op->gives_probs && Size(shortlist.size()) == op->projection.outputs,
                "a pointer has no head with its shortlist");
        require(0 <= layer && layer < kMaxLayers, "a cache layer is out of range");
        op->pointer = {layer, listed(shortlist), listed(slots), follow_bonus, max_token};
        cross_caches.push_back({layer, 1, op->projection.inputs});
    }

    // Tokens with this id see their whole block.
    void masks(Size token) { mask_token = token; }

    // Call this after the last operation. It gives back the memory that reading and packing the weights took.
    void trim() {
        arena_.trim();
#ifdef __GLIBC__
        malloc_trim(0);
#endif
    }

    const Head* final_head() const {
        return steps.empty() ? nullptr : std::get_if<Head>(&steps.back().operation);
    }

    struct CacheShape {
        Size layer, heads, head_size;
        bool in_int8 = false;
    };

    const Kernels& kernels;
    std::vector<Step> steps;
    std::vector<CacheShape> cross_caches;  // that it reads
    Size vocabulary = kMaxSize, mask_token = kNone, input_width = 0, output_width = 0,
         alignment_head_count = 0;
    std::array<Size, 5> weight_counts = {};  // that a greedy pass reads in each format
    bool stores = false, cached = false;     // whether it fills a cache, and whether it attends to one

  private:
    static constexpr Size kMaxLayers = 1024;
    static constexpr Size kMinScreened = 4096;        // With fewer outputs, a screen saves too little.
    static constexpr Size kMaxScreenedWidth = 16384;  // The bound allows for the rounding of sums so long.

    struct Mapping {
        Vector<uint8_t> content;
        int descriptor;
    };

    static std::vector<Size> listed(const Vector<int64_t>& ids) {
        std::vector<Size> copy(ids.size());
        if (!copy.empty()) std::memcpy(copy.data(), ids.data(), ids.nbytes());
        return copy;
    }

    void add(Operation operation, Size width) {
        require(!final_head(), "an operation follows the head");
        steps.push_back({std::move(operation), width, std::ssize(steps)});
    }

    // The width of a value that the next operation takes.
    Size use(Size value) {
        require(0 <= value && value < std::ssize(steps) && steps[value].width,
                "an operation takes no earlier value");
        steps[value].last_use = std::ssize(steps);
        return steps[value].width;
    }

    Table located(const Array& array) const {
        Table table = as_table(array);
        for (const Mapping& mapping : mappings_) {
            const auto offset = uintptr_t(table.data) - uintptr_t(mapping.content.data());
            if (offset < mapping.content.size())
                table.file = mapping.descriptor, table.file_offset = Size(offset);
        }
        return table;
    }

    Table kept(const Array& array) { return located(arrays_.emplace_back(array)); }

    static Norm make_norm(const std::string& kind, const Weights& weight, const Weights& bias, float epsilon,
                          Size width) {
        static const std::map<std::string, Norm::Kind> kKinds{
            {"affine", Norm::affine}, {"rms", Norm::rms}, {"layer", Norm::layer}};
        if (kind == "none") return {};
        require(kKinds.contains(kind) && weight, "a norm is unknown or has no weight");
        return {kKinds.at(kind), padded(weight, width), padded(bias, width), epsilon};
    }

    Projection make_projection(Size inputs, const Array& weight, const Weights& scales,
                               const Weights& bias) const {
        const Table table = as_table(weight);
        require(table.columns == inputs && (quantised_ || table.format != Format::fp16),
                "a weight does not suit its input");
        require(scales.has_value() == (table.format == Format::int8),
                "only an INT8 weight has scales, and it must");
        return {inputs, table.rows, padded(bias, table.rows)};
    }

    void pack(Projection& projection, Table table, const Weights& scales, Columns in_int4) {
        const Buffer<float> row_scales = padded(scales, scales ? table.rows : 0);
        table.scales = row_scales.data();
        const Threads packers{pool_->workers(), quantised_ == Format::int4 ? 1 : pool_->threads};
        const nb::gil_scoped_release unlocked;
        projection.format = quantised_ ? *quantised_
                            : scales   ? Format::int8
                                       : kernels.narrowest_format(table, packers);
        kernels.pack(projection, table, quantised_ == Format::int4 ? in_int4 : Columns::unchanged, arena_,
                     packers);
        weight_counts[size_t(projection.format)] += table.rows * table.columns;
    }

    std::shared_ptr<Pool> pool_;
    std::optional<Format> quantised_;
    bool screens_;
    std::vector<Mapping> mappings_;
    Arena arena_;
    std::vector<Array> arrays_;  // that operations read in place
};

}  // namespace blockdraft
