// Laying a weight matrix out in panels, in any format.

inline Size panel_bytes(const Projection& projection) {
    return lines_of(projection.format, projection.inputs) * line_bytes(projection.format);
}

inline const std::byte* panel_at(const Projection& projection, Size index) {
    return projection.panels + index * panel_bytes(projection);
}

// Scaled so, a value that FP16 holds has FP16's exponent and fraction in its own bits, even a subnormal one.
constexpr float kToHalf = 0x1p-112F;

// Returns the format of fewest bits that holds every weight exactly.
inline Format narrowest_format(const Table& weight, Threads threads) {
    std::atomic<bool> is_bf16 = true, is_fp16 = true;
    threads.share(weight.rows, weight.rows * weight.columns, [&](Items rows) {
        Buffer<float> scratch;
        for (Size index = 0; (is_bf16 || is_fp16) && rows.take(index);) {
            const auto* row = weight.fetch(index, scratch);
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

// Writes a row of any table as floats.
inline void read_row(const Table& table, Size index, float* to) {
    if (table.format == Format::int8) {
        const auto* row = table.row<int8_t>(index);
        const float scale = table.scales[index];
        for (Size at = 0; at < table.columns; ++at) to[at] = float(row[at * table.column_step]) * scale;
    } else if (table.format == Format::fp16) {
        thread_local Buffer<uint16_t> scratch;
        const uint16_t* row = table.fetch(index, scratch);
        const Size whole = table.columns / kLanes * kLanes;
        for (Size at = 0; at < whole; at += kLanes) store(to + at, load_halves(row + at));
        for (Size at = whole; at < table.columns; ++at) to[at] = widen(row[at]);
    } else {
        thread_local Buffer<float> scratch;
        std::copy_n(table.fetch(index, scratch), table.columns, to);
    }
}

// Rounds an output's weights to INT8 levels, and returns their scale. `width` is a whole number of vectors.
inline float quantise(float* weights, Size width) {
    const float scale = std::max(peak_of(weights, width), 1e-20F) / Isa::kWeightLimit;
    for (Size at = 0; at < width; at += kLanes)
        store(weights + at, nearest(load(weights + at) * (1 / scale)));
    return scale;
}

// Rounds a line of weights to levels from -8 to 7, and returns their scale, which BF16 holds. The scale's
// sign gives the extra level to the side that reaches further. Of a few scales, the one with the least error
// wins.
inline float quantise_nibbles(float* weights) {
    Floats highest = {}, lowest = {};
    for (Size at = 0; at < kLine; at += kLanes)
        highest = max(load(weights + at), highest), lowest = max(-load(weights + at), lowest);
    const float high = max_of(highest), low = std::max(max_of(lowest), 1e-20F),
                peak = high > low ? -high : low;
    const auto levels = [weights](Size at, float scale) {
        return -max(-max(nearest(load(weights + at) * (1 / scale)), splat(-8)), splat(-7));
    };
    float best = 1, least = kInfinity;
    for (const float reach : {7.6F, 8.2F, 8.8F}) {
        const float scale = std::bit_cast<float>(std::bit_cast<uint32_t>(peak / reach) & 0xffff0000);
        Floats squares = {};
        for (Size at = 0; at < kLine; at += kLanes) {
            const Floats error = load(weights + at) - levels(at, scale) * scale;
            squares = fma(error, error, squares);
        }
        if (const float error = sum_of(squares); error < least) least = error, best = scale;
    }
    for (Size at = 0; at < kLine; at += kLanes) store(weights + at, levels(at, best));
    return best;
}

// Rounds weights to FP16, with its largest value for any beyond, and with 0 for a subnormal one.
inline void round_to_halves(float* weights, Size width) {
    for (Size at = 0; at < width; at += kLanes) {
        const Floats value = -max(-max(load(weights + at), splat(-65504)), splat(-65504));
        store(weights + at, abs(value) < 0x1p-14F ? Floats{} : (Floats)(((Bits)value + 0x1000) & ~0x1fffU));
    }
}

// Where an output's 16 bits lie among those of its step. See `load_weights`.
inline Size bf16_place(Size lane) {
    return (lane / kLanes / 2 * kLanes + lane % kLanes) * 2 + lane / kLanes % 2;
}

// Returns a vector of steps from a line of levels. Byte b of step s is level s + b * kSteps, as in a `Block`.
inline Bits steps_of(const float* levels, Size first_step) {
    Bits steps = {};
    for (int byte = 0; byte < 4; ++byte)
        steps |= ((Bits)(load(levels + byte * kSteps + first_step) + kRounder) & 255) << 8 * byte;
    return steps;
}

// Puts a line of one output's weights, which already have the values that the format holds, in its panel.
inline void place_line(Format format, const float* weights, std::byte* line, Size lane) {
    auto* words = reinterpret_cast<uint32_t*>(line) + lane;
    auto* halves = reinterpret_cast<uint16_t*>(line) + (format == Format::bf16 ? bf16_place(lane) : lane);
    for (Size first = 0; first < kSteps; first += kLanes) {
        Bits steps = is_integer(format) ? steps_of(weights, first) : (Bits)load(weights + first);
        if (format == Format::int4) {
            steps = (steps ^ 0x08080808) & 0x0f0f0f0f;
            for (Size at = 0; at < kLanes; at += 2)
                words[(first + at) / 2 * kPanel] = steps[at] | steps[at + 1] << 4;
        } else if (format == Format::fp32 || format == Format::int8) {
            for (Size at = 0; at < kLanes; ++at) words[(first + at) * kPanel] = steps[at];
        } else {
            const auto scaled = (Bits)((Floats)steps * (format == Format::fp16 ? kToHalf : 0));
            steps = format == Format::bf16 ? steps >> 16 : (scaled >> 16 & 0x8000) | (scaled >> 13 & 0x7fff);
            for (Size at = 0; at < kLanes; ++at) halves[(first + at) * kPanel] = uint16_t(steps[at]);
        }
    }
}

// Records what `screen.h` needs for its bound: the norm of an output's rounding errors, and that of its
// rounded weights. The first also has room for the rounding of two sums in FP32, the screen's and the full
// head's.
inline void measure_rounding(Projection& projection, Size output, const float* weights, const float* levels,
                             float scale, Size width) {
    Floats errors = {}, squares = {};
    for (Size at = 0; at < width; at += kLanes) {
        const Floats rounded = load(levels + at) * scale, error = load(weights + at) - rounded;
        errors = fma(error, error, errors), squares = fma(rounded, rounded, squares);
    }
    const float error = safe_norm(errors), norm = projection.norms[output] = safe_norm(squares);
    projection.errors[output] = error + float(2 * width + 16) * kRoundoff * (norm + error);
}

// `weights` are padded with zeros to a whole line, and are overwritten.
inline void pack_output(Projection& projection, Size output, float* weights) {
    const Format format = projection.format;
    const Size inputs_a_line = is_integer(format) ? kLine : kSteps, lane = output % kPanel;
    std::byte* line = projection.panels + output / kPanel * panel_bytes(projection);
    float sum = 0;
    for (Size at = 0; at < projection.inputs; at += inputs_a_line, line += line_bytes(format)) {
        const float scale = format == Format::int4 ? quantise_nibbles(weights + at) : 1;
        place_line(format, weights + at, line, lane);
        if (!is_integer(format)) continue;
        Floats levels = {};
        for (Size step = 0; step < kLine; step += kLanes) levels += load(weights + at + step);
        if (format == Format::int8) {
            projection.sums[output] +=
                std::bit_cast<uint32_t>(sum_of(levels) + kRounder) - std::bit_cast<uint32_t>(kRounder);
            continue;
        }
        reinterpret_cast<uint16_t*>(line + kNibbleBytes)[bf16_place(lane)] =
            std::bit_cast<uint32_t>(scale) >> 16;
        projection.scales[output] = sum += sum_of(levels) * scale;
    }
}

// Packs a panel of a weight that export has quantised. Its rows need not be contiguous.
inline void copy_levels(Projection& projection, const Table& weight, Size index) {
    auto* panel = reinterpret_cast<int8_t*>(projection.panels + index * panel_bytes(projection));
    const Size first = index * kPanel, count = std::min(kPanel, weight.rows - first);
    uint32_t sums[kPanel] = {};
    for (Size input = 0; input < weight.columns; ++input) {
        const int8_t* column = weight.row<int8_t>(first) + input * weight.column_step;
        int8_t* step =
            panel + (input / kLine * kSteps + input % kSteps) * kPanel * 4 + input % kLine / kSteps;
        for (Size lane = 0; lane < count; ++lane)
            sums[lane] += step[lane * 4] = column[lane * weight.row_step];
    }
    std::copy_n(sums, count, &projection.sums[first]);
    std::copy_n(weight.scales + first, count, &projection.scales[first]);
}

// Returns a size for each column, by which its weights are divided and the projection's norm multiplies. Then
// no column is rounded much more coarsely than another. Any sizes are correct, so it only samples the rows.
inline Buffer<float> move_column_sizes(Projection& projection, const Table& weight, Columns columns) {
    const Size width = round_up(weight.columns, kPadding),
               step = ceil_div(weight.rows, columns == Columns::balanced ? 256 : 2048);
    const auto count = double(ceil_div(weight.rows, step));
    std::vector<double> means(width), squares(width);
    Buffer<float> row(width);
    for (Size index = 0; index < weight.rows; index += step) {
        read_row(weight, index, row.data());
        for (Size at = 0; at < width; ++at)
            means[at] += row[at] / count, squares[at] += row[at] / count * row[at];
    }
    if (columns == Columns::balanced) std::ranges::fill(means, 0);
    projection.means.assign(means.begin(), means.end());
    Norm& norm = projection.norm;
    if (norm.kind == Norm::none) norm = {Norm::affine, Buffer<float>(width, 1), Buffer<float>(width)};
    Buffer<float> sizes(width);
    for (Size at = 0; at < width; ++at) {
        const double variance = std::min(1e30, std::max(1e-30, squares[at] - means[at] * means[at]));
        sizes[at] = float(std::pow(variance, columns == Columns::balanced ? 0.25 : 0.5));
        norm.weight[at] *= sizes[at], norm.bias[at] *= sizes[at];
    }
    return sizes;
}

// Packs in the projection's format. A format of 16 bits must hold unchanged weights exactly.
inline void pack(Projection& projection, const Table& weight, Columns columns, Arena& arena,
                 Threads threads) {
    const Format format = projection.format;
    const Size panels = ceil_div(weight.rows, kPanel), padded = round_up(weight.rows, kPadding),
               width = round_up(weight.columns, kPadding);
    const bool is_scaled = columns != Columns::unchanged, is_screen = is_scaled && format != Format::int4;
    const Buffer<float> sizes = is_scaled ? move_column_sizes(projection, weight, columns) : Buffer<float>();
    projection.panels = arena.take(panels * panel_bytes(projection));
    projection.scales.resize(is_integer(format) ? padded : 0);
    projection.sums.resize(format == Format::int8 ? padded : 0);
    projection.errors.resize(is_screen ? padded : 0), projection.norms.resize(is_screen ? padded : 0);
    threads.for_each(panels, weight.rows * weight.columns, [&](Size panel) {
        const Size first = panel * kPanel, count = std::min(kPanel, weight.rows - first);
        if (format == Format::int8 && weight.format == Format::int8)
            return copy_levels(projection, weight, panel);
        Buffer<float> row(width), exact(is_screen ? width : 0);
        for (Size output = first; output < first + count; ++output) {
            read_row(weight, output, row.data());
            for (Size at = 0; is_scaled && at < width; at += kLanes)
                store(&row[at], (load(&row[at]) - load(&projection.means[at])) / load(&sizes[at]));
            if (is_screen) exact = row;
            float scale = 1;
            if (format == Format::int8) scale = projection.scales[output] = quantise(row.data(), width);
            else if (is_screen) round_to_halves(row.data(), width);
            if (is_screen) measure_rounding(projection, output, exact.data(), row.data(), scale, width);
            pack_output(projection, output, row.data());
        }
    });
}
