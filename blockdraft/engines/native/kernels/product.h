// The product of a block of tokens with a panel of weights. Every matrix product is made of these.
//
// An output is summed over its inputs in order, in one lane. So it does not depend on the other tokens.

constexpr Size kPanel = Isa::kPanelVectors * kLanes;  // outputs
constexpr Size kSteps = kLine / 4;  // in a line of a token's inputs; a step is one float or four bytes

constexpr Size tile_height(Format format) {
    if (format == Format::int4) return Isa::kInt8Tile / 2;  // It keeps two sums for each output.
    return format == Format::int8 ? Isa::kInt8Tile : Isa::kFloatTile;
}
constexpr Size kTile = tile_height(Format::fp32);

// The INT8 level that stands for an input of 0.
constexpr int zero_point(bool is_rectified) { return (is_rectified ? 0 : 128) - Isa::kLevelOffset; }

constexpr Size step_bytes(Format format) {
    return format == Format::bf16 || format == Format::fp16 ? 2 * kPanel : 4 * kPanel;
}
constexpr Size lines_of(Format format, Size inputs) {
    return ceil_div(inputs, is_integer(format) ? kLine : kSteps);
}

// In INT4 two steps share their bytes, and a line's weights are followed by their scales, in BF16.
constexpr Size kNibbleBytes = kSteps / 2 * step_bytes(Format::int8);
constexpr Size line_bytes(Format format) {
    return format == Format::int4 ? kNibbleBytes + step_bytes(Format::bf16) : kSteps * step_bytes(format);
}

// Tokens' inputs as [tiles, lines, kTile, kSteps], so that a tile reads them in order.
struct Block {
    void reset(Format weights, Size token_count, Size inputs) {
        format = weights, tokens = token_count, lines = lines_of(format, inputs);
        tiles = ceil_div(tokens, tile_height(format)), height = ceil_div(tokens, tiles);
        at_least(data, tiles * lines * kTile * kSteps);
        at_least(scales, tokens);
    }
    float* first_line(Size token) {
        return &data[(token / height * lines * kTile + token % height) * kSteps];
    }

    // `inputs` are padded with zeros to a whole line.
    void write(Size token, const float* inputs) {
        float* line = first_line(token);
        for (Size at = 0; at < lines * kSteps; at += kSteps, line += kTile * kSteps)
            for (Size lane = 0; lane < kSteps; lane += kLanes) store(line + lane, load(inputs + at + lane));
    }

    // Byte b of step s is input s + b * kSteps of its line, which needs no shuffle.
    void quantise(Size token, const float* inputs, bool is_rectified) {
        scales[token] = std::max(peak_of(inputs, lines * kLine), 1e-30F) / (is_rectified ? 255.F : 127.F);
        const Floats factor = splat(1 / scales[token]),
                     zero = splat(kRounder + float(zero_point(is_rectified)));
        float* line = first_line(token);
        for (Size at = 0; at < lines * kLine; at += kLine, line += kTile * kSteps) {
            for (Size lane = 0; lane < kSteps; lane += kLanes) {
                Bits bytes = {};
                for (int byte = 0; byte < 4; ++byte)
                    bytes |= ((Bits)fma(load(inputs + at + byte * kSteps + lane), factor, zero) & 255)
                             << 8 * byte;
                store(line + lane, (Floats)bytes);
            }
        }
    }

    // Returns the values that `quantise` gave to a vector of inputs that were not rectified.
    Floats dequantised(Size token, Size input) {
        const auto bytes = (Bits)load(first_line(token) + input / kLine * kTile * kSteps + input % kSteps);
        const Bits levels = ((bytes >> uint32_t(input % kLine / kSteps * 8)) + Isa::kLevelOffset) & 255;
        return __builtin_convertvector((Ints)levels - 128, Floats) * scales[token];
    }

    Format format = Format::fp32;
    Size tokens = 0, lines = 0, tiles = 0, height = 0;
    Buffer<float> data, scales;
};

struct Panel {
    const void* weights;
    Size step;         // bytes from one step's weights to the next's
    const void* next;  // as many bytes are prefetched from here, while this panel is multiplied
};

// One of a step's vectors of weights. In BF16 a 32-bit lane holds an output of each of two vectors.
template <Format kFormat>
Floats load_weights(const char* step, int vector) {
    if constexpr (kFormat == Format::bf16) {
        const auto pairs = (Bits)load(step + vector / 2 * 4 * kLanes);
        return (Floats)(vector % 2 ? pairs & 0xffff0000 : pairs << 16);
    } else if constexpr (kFormat == Format::fp16) {
        return load_halves(step + vector * 2 * kLanes);
    } else {
        return load(step + vector * 4 * kLanes);
    }
}

// In INT8, `input` holds four levels, and the vectors hold integers.
template <Format kFormat>
Floats accumulate(Floats sums, float input, Floats weights) {
    using Integers = Isa::Integers;
    if constexpr (kFormat == Format::int8)
        return (Floats)Isa::dot_bytes((Integers)sums, std::bit_cast<int32_t>(input), (Integers)weights);
    else return fma(splat(input), weights, sums);
}

template <Format kFormat, int kHeight>
void multiply_tile(const float* inputs, Size lines, Panel panel, Size ahead_step, float* out, Size stride) {
    constexpr int kVectors = Isa::kPanelVectors;
    const auto* weights = static_cast<const char*>(panel.weights);
    auto ahead = reinterpret_cast<uintptr_t>(panel.next);
    Floats sums[kHeight][kVectors] = {};
    for (Size line = 0; line < lines; ++line, inputs += (kTile - 1) * kSteps) {
#pragma GCC unroll 2
        for (Size step = 0; step < kSteps; ++step, ++inputs, weights += panel.step, ahead += ahead_step) {
            for (Size at = 0; at < step_bytes(kFormat); at += kLine)
                __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 2);
            Floats loaded[kVectors];
#pragma GCC unroll 4
            for (int vector = 0; vector < kVectors; ++vector)
                loaded[vector] = load_weights<kFormat>(weights, vector);
#pragma GCC unroll 12
            for (int token = 0; token < kHeight; ++token) {
#pragma GCC unroll 4
                for (int vector = 0; vector < kVectors; ++vector)
                    sums[token][vector] =
                        accumulate<kFormat>(sums[token][vector], inputs[token * kSteps], loaded[vector]);
            }
        }
    }
#pragma GCC unroll 12
    for (int token = 0; token < kHeight; ++token, out += stride) {
#pragma GCC unroll 4
        for (int vector = 0; vector < kVectors; ++vector) store(out + vector * kLanes, sums[token][vector]);
    }
}

// A nibble holds its weight plus 8. Each line is summed in integers, and then scaled. The results are floats.
template <int kHeight>
void multiply_nibbles(const float* inputs, Size lines, Panel panel, Size ahead_step, float* out,
                      Size stride) {
    using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
    constexpr int kVectors = Isa::kPanelVectors;
    const auto* weights = static_cast<const char*>(panel.weights);
    auto ahead = reinterpret_cast<uintptr_t>(panel.next);
    Floats totals[kHeight][kVectors] = {};
    for (Size line = 0; line < lines; ++line, inputs += kTile * kSteps, weights += line_bytes(Format::int4)) {
        Floats sums[kHeight][kVectors] = {};
#pragma GCC unroll 2
        for (Size step = 0; step < kSteps; step += 2, ahead += 2 * ahead_step) {
            for (Size at = 0; at <= step_bytes(Format::int8); at += kLine)
                __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 2);
#pragma GCC unroll 4
            for (int vector = 0; vector < kVectors; ++vector) {
                const auto pairs = (Bits)load(weights + (step / 2 * kPanel + vector * kLanes) * 4);
#pragma GCC unroll 2
                for (int half = 0; half < 2; ++half) {
                    const auto nibbles = (Floats)((Bytes)(pairs >> 4 * half & 0x0f0f0f0f) - 8);
#pragma GCC unroll 6
                    for (int token = 0; token < kHeight; ++token)
                        sums[token][vector] = accumulate<Format::int8>(
                            sums[token][vector], inputs[token * kSteps + step + half], nibbles);
                }
            }
        }
#pragma GCC unroll 4
        for (int vector = 0; vector < kVectors; ++vector) {
            const Floats scales = load_weights<Format::bf16>(weights + kNibbleBytes, vector);
#pragma GCC unroll 6
            for (int token = 0; token < kHeight; ++token)
                totals[token][vector] = fma(__builtin_convertvector((Ints)sums[token][vector], Floats),
                                            scales, totals[token][vector]);
        }
    }
    for (int token = 0; token < kHeight; ++token, out += stride)
        for (int vector = 0; vector < kVectors; ++vector) store(out + vector * kLanes, totals[token][vector]);
}

template <Format kFormat, int... kHeights>
constexpr auto tiles_of(std::integer_sequence<int, kHeights...>) {
    constexpr int kMost = tile_height(kFormat);
    if constexpr (kFormat == Format::int4)
        return std::array{multiply_nibbles<std::min(kHeights + 1, kMost)>...};
    else return std::array{multiply_tile<kFormat, std::min(kHeights + 1, kMost)>...};
}

constexpr auto kHeights = std::make_integer_sequence<int, kTile>();
constexpr std::array kTiles = {tiles_of<Format::fp32>(kHeights), tiles_of<Format::bf16>(kHeights),
                               tiles_of<Format::fp16>(kHeights), tiles_of<Format::int8>(kHeights),
                               tiles_of<Format::int4>(kHeights)};

#ifdef USES_AMX
#include "amx.h"
#endif

// Writes [tokens, kPanel] to `out`. Each tile prefetches its share, so memory is busy all the while.
inline void multiply(Block& block, Panel panel, float* out, Size stride) {
#ifdef USES_AMX
    if (block.format == Format::int8 && block.tokens >= kAmxTokens)
        return multiply_with_amx(block, panel, out, stride);
#endif
    const Size ahead_step = ceil_div(line_bytes(block.format), kSteps * block.tiles);
    for (Size first = 0; first < block.tokens; first += block.height) {
        const Size height = std::min(block.height, block.tokens - first);
        kTiles[static_cast<int>(block.format)][height - 1](block.first_line(first), block.lines, panel,
                                                           ahead_step, out + first * stride, stride);
        panel.next = reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(panel.next) +
                                                   ahead_step * block.lines * kSteps);
    }
}
