// Attention to a long source in INT8, for a quarter of the bytes and, with VNNI, of the time.
//
// Each feature of the keys and of the values loses its mean and gets a scale of its own. Softmax ignores the
// keys' mean, and their scales move into the query. Weights are rounded a chunk of slots at a time, relative
// to that chunk's highest, so one peak does not round all the rest to zero.

constexpr Size kChunk = Int8Head::kChunk;
constexpr float kLog2E = 1.44269504F;

// Turns rows, [length, width], into levels. Writes each column's mean, and its scale.
inline void to_levels(float* rows, Size length, Size width, float* means, float* scales) {
    for (Size at = 0; at < width; at += kLanes) {
        Floats highest = splat(-kInfinity), lowest = highest, sums = {};
        for (const float* row = rows + at; row < rows + length * width; row += width)
            sums += load(row), highest = max(load(row), highest), lowest = max(-load(row), lowest);
        const Floats mean = sums / float(length);
        const Floats scale =
            max(max(highest - mean, lowest + mean), splat(1e-20F)) / float(Isa::kWeightLimit);
        const Floats factor = 1 / scale;
        for (float* row = rows + at; row < rows + length * width; row += width)
            store(row, nearest((load(row) - mean) * factor));
        store(means + at, mean), store(scales + at, scale);
    }
}

// `read_key(slot, to)` and `read_value(slot, to)` each write `size` floats.
template <class Key, class Value>
void quantise_head(Int8Head& head, Size size, Size length, const Key& read_key, const Value& read_value) {
    head.reset(size, length);
    const Size width = head.width, slots = round_up(length, kChunk);
    Buffer<float>& rows = per_thread<Buffer<float>, Int8Head>();
    rows.assign(slots * width, 0.F);
    for (Size slot = 0; slot < length; ++slot) read_key(slot, &rows[slot * width]);
    to_levels(rows.data(), length, width, head.value_means.data(), head.key_scales.data());
    for (Size slot = 0; slot < length; ++slot) {
        auto* panel = reinterpret_cast<std::byte*>(head.keys(slot / kPanel * kPanel));
        Floats sums = {};
        for (Size at = 0; at < width; at += kLanes) sums += load(&rows[slot * width + at]);
        for (Size at = 0; at < width; at += kLine)
            place_line(Format::int8, &rows[slot * width + at], panel + at * kPanel, slot % kPanel);
        head.key_offsets[slot] = sum_of(sums) * float(zero_point(false));
    }

    for (Size slot = 0; slot < length; ++slot) read_value(slot, &rows[slot * width]);
    to_levels(rows.data(), length, width, head.value_means.data(), head.value_scales.data());
    for (Size first = 0; first < slots; first += kChunk) {
        for (Size at = 0; at < width; at += kLanes) {
            int8_t* panel = head.values(first) + at / kPanel * kPanel * kChunk + at % kPanel * 4;
            Floats sums = {};
            for (Size step = 0; step < kChunk / 4; ++step) {
                const Size slot = first + step / kSteps * kLine + step % kSteps;
                Bits bytes = {};
                for (int byte = 0; byte < 4; ++byte) {
                    const Floats levels = load(&rows[(slot + byte * kSteps) * width + at]);
                    sums += levels, bytes |= ((Bits)(levels + kRounder) & 255) << 8 * byte;
                }
                store(panel + step * step_bytes(Format::int8), (Floats)bytes);
            }
            store(&head.value_offsets[first / kChunk * width + at], sums * float(zero_point(true)));
        }
    }
}

inline void quantise_head(Int8Head& head, Size size, const Span& span, const Matrix& keys, Size key_column,
                          const Matrix& values, Size value_column) {
    quantise_head(
        head, size, span.count,
        [&](Size slot, float* to) { std::copy_n(keys.row(span.first + slot) + key_column, size, to); },
        [&](Size slot, float* to) { std::copy_n(values.row(span.first + slot) + value_column, size, to); });
}

inline void quantise_head(Int8Head& head, const HeadCache& cache) {
    const auto read_key = [&](Size slot, float* to) {
        const float* key = cache.key(slot);
        for (Size at = 0; at < cache.size; ++at) to[at] = key[at * HeadCache::kPanel];
    };
    quantise_head(head, cache.size, cache.length, read_key,
                  [&](Size slot, float* to) { std::copy_n(cache.value(slot), cache.size, to); });
}

// Fills a block with `count` queries, which lie `stride` apart.
inline void quantise_queries(Block& block, const Int8Head& head, const float* queries, Size stride,
                             Size count, float scale) {
    float* query = at_least(per_thread<Buffer<float>, Block>(), head.width);
    std::fill_n(query, head.width, 0.F);
    block.reset(Format::int8, count, head.width);
    for (Size token = 0; token < count; ++token, queries += stride) {
        for (Size at = 0; at < head.size; ++at) query[at] = queries[at] * scale * head.key_scales[at];
        block.quantise(token, query, false);
    }
}

// Writes the integer sums of the chunk at slot `first`, [queries, kChunk], and prefetches the next chunk's
// keys.
inline void score_chunk(Block& queries, Int8Head& head, Size first, float* sums) {
    for (Size at = 0; at < kChunk; at += kPanel) {
        const int8_t* keys = head.keys(first + at);
        multiply(queries, {keys, step_bytes(Format::int8), keys + head.chunk_bytes()}, sums + at, kChunk);
    }
}

// Returns a vector of scores, which the query's scale has yet to multiply. Past the last slot they are -inf.
inline Floats chunk_scores(const Int8Head& head, Size slot, const float* sums) {
    return __builtin_convertvector((Ints)load(sums), Floats) - load(&head.key_offsets[slot]);
}

// Returns 2^x to 1e-4, for x up to 8. That is ample for a weight of 8 bits.
inline Floats rough_exp2(Floats x) {
    x = max(x, splat(-40));
    const Floats shifted = x + kRounder, rest = x - (shifted - kRounder);
    const Floats series =
        fma(fma(fma(splat(0.05517F), rest, splat(0.24261F)), rest, splat(0.69326F)), rest, splat(0.99993F));
    return (Floats)((Bits)series + ((Bits)shifted << 23));
}

// Turns one query's sums for a chunk into levels up to 255. Returns the highest score, and adds up the
// weights.
inline float weigh_chunk(const Int8Head& head, Size first, const float* sums, float scale, float* line,
                         Floats& total) {
    Floats scores[kChunk / kLanes], peaks = splat(-kInfinity);
    for (Size at = 0; at < kChunk; at += kLanes)
        peaks = max(scores[at / kLanes] = chunk_scores(head, first + at, sums + at), peaks);
    const float peak = max_of(peaks);
    const Floats factor = splat(scale * kLog2E), log_of_255 = splat(7.99435F);
    for (Size at = 0; at < kChunk; at += kLine, line += kTile * kSteps) {
        for (Size lane = 0; lane < kSteps; lane += kLanes) {
            Bits bytes = {};
#pragma GCC unroll 4
            for (int byte = 0; byte < 4; ++byte) {
                const Floats score = scores[(at + byte * kSteps + lane) / kLanes];
                const Floats weight = rough_exp2(fma(score - peak, factor, log_of_255));
                total += weight;
                bytes |= ((Bits)(weight + (kRounder + float(zero_point(true)))) & 255) << 8 * byte;
            }
            store(line + lane, (Floats)bytes);
        }
    }
    return peak * scale;
}

// `column` is where the head's queries lie in `input`, and its results in `out`.
inline void attend_in_int8(Int8Head& head, float scale, const Span& span, const Matrix& input, Size column,
                           Matrix& out) {
    constexpr Size kGroup = 2 * Isa::kInt8Tile, kPadded = round_up(kGroup, kLanes);  // queries at a time
    Block &queries = per_thread<Block, Int8Head>(), &weights = per_thread<Block, Attention>();
    const Size width = head.width;
    float* mixed = at_least(per_thread<Buffer<float>, Attention>(), 2 * kGroup * width);
    float* results = mixed + kGroup * width;
    alignas(kLine) float sums[kGroup][kChunk], peaks[kPadded], chunk_peaks[kPadded] = {}, kept[kPadded],
                                                               added[kPadded];
    for (Size start = span.first; start < span.first + span.count; start += kGroup) {
        const Size count = std::min(kGroup, span.first + span.count - start);
        quantise_queries(queries, head, input.row(start) + column, input.stride, count, scale);
        weights.reset(Format::int8, count, kChunk);
        std::fill_n(results, count * width, 0.F), std::fill_n(peaks, kPadded, -kInfinity);
        Floats totals[kGroup] = {}, chunk_totals[kGroup];
        for (Size first = 0; first < head.length; first += kChunk) {
            score_chunk(queries, head, first, sums[0]);
            for (Size token = 0; token < count; ++token)
                chunk_peaks[token] = weigh_chunk(head, first, sums[token], queries.scales[token],
                                                 weights.first_line(token), chunk_totals[token] = Floats{});
            for (Size at = 0; at < width; at += kPanel) {
                const int8_t* values = head.values(first) + at * kChunk;
                multiply(weights, {values, step_bytes(Format::int8), values + head.chunk_bytes()}, mixed + at,
                         width);
            }
            // The results so far and this chunk's are each relative to a peak, and the higher peak stays.
            for (Size at = 0; at < count; at += kLanes) {
                const Floats old = load(peaks + at), own = load(chunk_peaks + at), peak = max(own, old);
                store(kept + at, exp_negative(old - peak)), store(added + at, exp_negative(own - peak));
                store(peaks + at, peak);
            }
            const float* offsets = &head.value_offsets[first / kChunk * width];
            for (Size token = 0; token < count; ++token) {
                const Floats old = splat(kept[token]), own = splat(added[token]);
                totals[token] = fma(totals[token], old, chunk_totals[token] * own);
                for (Size at = token * width, feature = 0; feature < width; at += kLanes, feature += kLanes) {
                    const Floats sum =
                        __builtin_convertvector((Ints)load(mixed + at), Floats) - load(offsets + feature);
                    store(results + at, fma(load(results + at), old, sum * own));
                }
            }
        }
        for (Size token = 0; token < count; ++token) {
            const float factor = 1 / sum_of(totals[token]);
            float* result = out.row(start + token) + column;
            for (Size at = 0; at < head.size; ++at)
                result[at] =
                    results[token * width + at] * factor * head.value_scales[at] + head.value_means[at];
        }
    }
}
