// Laying a weight matrix out in panels, in 16 bits if that loses nothing.

inline Size panel_bytes(const Projection& projection) {
    return lines_of(projection.format, projection.inputs) * kSteps * step_bytes(projection.format);
}

inline const std::byte* panel_at(const Projection& projection, Size index) {
    return projection.panels + index * panel_bytes(projection);
}

// Scaled so, a value that FP16 holds has FP16's exponent and fraction in its own bits, even a subnormal one.
constexpr float kToHalf = 0x1p-112F;

inline Format narrowest_format(const Table& weight, Threads threads) {
    std::atomic<bool> is_bf16 = true, is_fp16 = true;
    threads.share(weight.rows, weight.rows * weight.columns, [&](Items rows) {
        for (Size index = 0; (is_bf16 || is_fp16) && rows.take(index);) {
            const auto* row = weight.row<float>(index);
            uint32_t low_bits = 0, inexact = 0;
            for (Size at = 0; at < weight.columns; ++at)
                low_bits |= std::bit_cast<uint32_t>(row[at]) & 0xffff;
            if (low_bits && is_bf16) is_bf16 = false;
            for (Size at = 0; at < weight.columns; ++at) {
                const float scaled = row[at] * kToHalf;
                inexact |= (std::bit_cast<uint32_t>(scaled) & 0x1fff) | (scaled * 0x1p112F != row[at]) |
                           (std::abs(row[at]) > 65504);
            }
            if (inexact && is_fp16) is_fp16 = false;
        }
    });
    return is_bf16 ? Format::bf16 : is_fp16 ? Format::fp16 : Format::fp32;
}

// Copies a panel's outputs from `first` on. `place` puts one weight, given its input and its output's lane.
template <class Weight, class Place>
void transpose(const Table& weight, Size first, const Place& place) {
    const Size count = std::min(kPanel, weight.rows - first), step = weight.column_step;
    for (Size start = 0; start < weight.columns; start += kLine) {
        const Size stop = std::min(start + kLine, weight.columns);
        for (Size lane = 0; lane < count; ++lane) {
            const auto* row = weight.row<Weight>(first + lane);
            for (size_t input = start; input < size_t(stop); ++input) place(input, lane, row[input * step]);
        }
    }
}

// A panel's outputs from `first` on as INT8, in `levels`, with a scale for each.
inline Table quantise(const Table& weight, Size first, Buffer<int8_t>& levels, Buffer<float>& scales) {
    const Size count = std::min(kPanel, weight.rows - first), width = weight.columns;
    for (Size lane = 0; lane < count; ++lane) {
        const auto* row = weight.row<float>(first + lane);
        int8_t* level = at_least(levels, count * width) + lane * width;
        uint32_t peak = std::bit_cast<uint32_t>(1e-20F);  // magnitudes are ordered as their bits are
        for (Size at = 0; at < width; ++at) peak = std::max(peak, std::bit_cast<uint32_t>(std::abs(row[at])));
        const float factor = 1 / (scales[first + lane] = std::bit_cast<float>(peak) / Isa::kWeightLimit);
        for (Size at = 0; at < width; ++at)
            level[at] = int8_t(std::bit_cast<uint32_t>(row[at] * factor + kRounder));
    }
    return {levels.data(), Format::int8, count, width, width, 1};
}

inline void pack_panel(Projection& projection, const Table& weight, Size index) {
    void* panel = projection.panels + index * panel_bytes(projection);
    auto* halves = static_cast<uint16_t*>(panel);
    const Size first = index * kPanel;
    switch (projection.format) {
        case Format::fp32:
            return transpose<float>(weight, first, [=](size_t input, Size lane, float value) {
                static_cast<float*>(panel)[input * kPanel + lane] = value;
            });
        case Format::bf16:  // See `load_weights`.
            return transpose<float>(weight, first, [=](size_t input, size_t lane, float value) {
                const size_t vector = lane / kLanes;
                halves[input * kPanel + (vector / 2 * kLanes + lane % kLanes) * 2 + vector % 2] =
                    std::bit_cast<uint32_t>(value) >> 16;
            });
        case Format::fp16:
            return transpose<float>(weight, first, [=](size_t input, Size lane, float value) {
                const auto bits = std::bit_cast<uint32_t>(value * kToHalf);
                halves[input * kPanel + lane] = (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff);
            });
        case Format::int8:
            uint32_t sums[kPanel] = {};
            Buffer<int8_t> levels;
            const bool is_ready = weight.format == Format::int8;
            transpose<int8_t>(
                is_ready ? weight : quantise(weight, first, levels, projection.scales), is_ready ? first : 0,
                [&sums, panel](size_t input, Size lane, int8_t value) {
                    const size_t step = input / kLine * kSteps + input % kSteps;
                    static_cast<int8_t*>(panel)[(step * kPanel + lane) * 4 + input % kLine / kSteps] = value;
                    sums[lane] += value;
                });
            std::copy_n(sums, kPanel, &projection.sums[first]);
    }
}

inline void pack(Projection& projection, const Table& weight, bool quantises, Arena& arena, Threads threads) {
    const Size panels = ceil_div(weight.rows, kPanel);
    const bool is_int8 = quantises || weight.format == Format::int8;
    projection.format = is_int8 ? Format::int8 : narrowest_format(weight, threads);
    projection.panels = arena.take(panels * panel_bytes(projection));
    projection.sums.resize(is_int8 ? panels * kPanel : 0);
    projection.scales.resize(projection.sums.size());
    threads.for_each(panels, weight.rows * weight.columns,
                     [&](Size index) { pack_panel(projection, weight, index); });
}
