// Attention, a head of a row at a time. It reads only that row's slots, and the cache is written in place.

constexpr Size kQueries = 4 * kTile;  // that are scored together

// Writes [queries, slots], and as many more as fill a panel. Meanwhile it prefetches the values.
inline void score_keys(Block& queries, const HeadCache& cache, Size slots, float* scores, Size stride) {
    for (Size slot = 0; slot < slots; slot += kPanel) {
        const Panel panel{cache.key(slot), 4 * HeadCache::kPanel, cache.value(slot)};
        multiply(queries, panel, scores + slot, stride);
    }
}

// `scores` are those of the positions from 0 on.
inline void add_relative_bias(float* scores, Size count, Size position, const float* bias, Size reach) {
    const Size near = std::clamp<Size>(position - reach, 0, count),
               far = std::clamp<Size>(position + reach, 0, count);
    const float first = bias[0], last = bias[2 * reach];
    for (Size at = 0; at < near; ++at) scores[at] += first;
    for (Size at = near; at < far; ++at) scores[at] += bias[at - position + reach];
    for (Size at = far; at < count; ++at) scores[at] += last;
}

// Turns a token's scores into weights, which are 0 in slots that it does not see. Returns their sum.
// The visible scores are gathered first, so a branch of a tree sums them exactly as a chain would.
inline float masked_softmax(const Attention& op, Size head, const Token& token, Size end, float* scores,
                            Size padded, float* spare) {
    const bool has_gaps = !op.is_cross && op.layer != kNone && !token.slots.empty();
    const Size count = has_gaps ? std::ssize(token.slots) : end;
    float* visible = has_gaps ? spare : scores;
    for (Size at = 0; has_gaps && at < count; ++at) visible[at] = scores[token.slots[at]];
    if (const Table& bias = op.relative_bias; bias.data)
        add_relative_bias(visible, count, token.position, bias.row<float>(head), bias.columns / 2);
    const float sum = exponentiate(visible, count, visible).sum;
    std::fill(scores + (has_gaps ? 0 : round_up(count, kLanes)), scores + padded, 0.F);
    for (Size at = 0; has_gaps && at < count; ++at) scores[token.slots[at]] = visible[at];
    return sum;
}

struct Scratch {
    Block block;
    Buffer<float> floats;
    LayerCache passing;  // These two hold one head of a layer that has no cache.
    Int8Head int8_passing;
};

// `next` is prefetched for whatever follows.
inline void attend(const Attention& op, Size head, const HeadCache& cache, const Batch& batch,
                   const Span& span, const Matrix& input, Matrix& out, Scratch& scratch, const float* next) {
    Block& block = scratch.block;
    const Size size = op.head_size, slots = cache.length,
               stride = round_up(slots, HeadCache::kPanel) + kSteps;
    float* scores = at_least(scratch.floats, (kQueries + 1) * (stride + cache.stride));
    float *spare = scores + kQueries * stride, *query = spare + stride, *mixed = query + cache.stride;
    std::fill_n(query, cache.stride, 0.F);
    for (Size first = span.first; first < span.first + span.count; first += kQueries) {
        const Size count = std::min(kQueries, span.first + span.count - first);
        block.reset(Format::fp32, count, size);
        for (Size token = 0; token < count; ++token) {
            const float* unscaled = input.row(first + token) + head * size;
            for (Size at = 0; at < size; ++at) query[at] = unscaled[at] * op.scale;
            block.write(token, query);
        }
        score_keys(block, cache, slots, scores, stride);
        block.reset(Format::fp32, count, slots);
        for (Size index = 0; index < count; ++index) {
            const Token& token = batch.tokens[first + index];
            const Size end = op.is_cross || op.layer == kNone ? slots : token.end;
            block.scales[index] = 1 / masked_softmax(op, head, token, end, scores + index * stride,
                                                     round_up(slots, kSteps), spare);
            block.write(index, scores + index * stride);
        }
        for (Size at = 0; at < size; at += kPanel)
            multiply(block, {&cache.values[at], 4 * cache.stride, next + at * slots}, mixed + at,
                     cache.stride);
        for (Size token = 0; token < count; ++token) {
            float* result = out.row(first + token) + head * size;
            const float factor = block.scales[token];
            for (Size at = 0; at < size; ++at) result[at] = mixed[token * cache.stride + at] * factor;
        }
    }
}

inline void write_cache(const HeadCache& cache, const Span& span, Size start, const Matrix& keys,
                        Size key_column, const Matrix& values, Size value_column) {
    for (Size at = 0; at < span.count; ++at)
        cache.write(start + at, keys.row(span.first + at) + key_column,
                    values.row(span.first + at) + value_column);
}

// Makes room for the batch's tokens in a layer of each row's self-attention cache.
inline void extend_caches(const Attention& op, const Batch& batch, Threads threads) {
    std::vector<const Span*> lacking;
    for (const Span& span : batch.spans) {
        if (std::ssize(span.row->own) <= op.layer) span.row->own.resize(op.layer + 1);
        if (!span.row->own[op.layer].has_room(op.heads, op.head_size, span.start + span.count))
            lacking.push_back(&span);
    }
    threads.for_each(std::ssize(lacking), std::ssize(lacking) * Threads::kWorthSharing, [&](Size at) {
        lacking[at]->row->own[op.layer].reserve(op.heads, op.head_size,
                                                lacking[at]->start + lacking[at]->count);
    });
    for (const Span& span : batch.spans) span.row->own[op.layer].length = span.start + span.count;
}

// Gives each long source a copy of this layer in INT8, unless it has one.
inline void copy_to_int8(const Attention& op, const Batch& batch, Threads threads) {
    for (const Span& span : batch.spans) {
        std::vector<Int8Head>& heads = span.row->int8_layer(op.layer);
        if (!heads.empty() || std::ssize(span.row->source_ids) < kLongSource) continue;
        std::vector<Int8Head> made(op.heads);
        threads.for_each(op.heads, Threads::kWorthSharing,
                         [&](Size head) { quantise_head(made[head], span.row->cross[op.layer].head(head)); });
        heads = std::move(made);
    }
}

// Returns the head of a row's source in INT8, if that is what this operation reads.
inline Int8Head* int8_source(const Attention& op, Row& row, Size head) {
    const bool is_read = op.in_int8 && op.is_cross && !row.int8_cross[op.layer].empty();
    return is_read ? &row.int8_cross[op.layer][head] : nullptr;
}

inline void attention(const Attention& op, const Batch& batch, const Matrix& input, Matrix& out,
                      Threads threads) {
    const Size width = op.heads * op.head_size, rows = std::ssize(batch.spans), items = op.heads * rows;
    Size cost = 0;
    for (const Span& span : batch.spans)
        cost += (span.count + 8) * width *
                (op.is_cross ? std::ssize(span.row->source_ids) : span.start + span.count);
    if (!op.is_cross && op.layer != kNone) extend_caches(op, batch, threads);
    if (op.is_cross && op.in_int8) copy_to_int8(op, batch, threads);
    const auto int8_of = [&](Size item) {
        return int8_source(op, *batch.spans[item / op.heads].row, item % op.heads);
    };
    // Rows are the outer loop, so that caches and activations are read in order.
    const auto cache_of = [&](Size item) {
        Row& row = *batch.spans[item / op.heads].row;
        return (op.is_cross ? row.cross : row.own)[op.layer].head(item % op.heads);
    };
    threads.share(items, 2 * cost, [&](Items own) {
        auto& scratch = per_thread<Scratch>();
        for (Size item = 0; own.take(item);) {
            const Span& span = batch.spans[item / op.heads];
            const Size head = item % op.heads, column = head * op.head_size;
            if (op.in_int8 && op.layer == kNone)
                quantise_head(scratch.int8_passing, op.head_size, span, input, width + column, input,
                              2 * width + column);
            if (Int8Head* source = op.in_int8 && op.layer == kNone ? &scratch.int8_passing : int8_of(item)) {
                attend_in_int8(*source, op.scale, span, input, column, out);
                continue;
            }
            if (op.layer == kNone) scratch.passing.reset(1, op.head_size, span.count);
            const HeadCache cache = op.layer == kNone ? scratch.passing.head(0) : cache_of(item);
            if (!op.is_cross)
                write_cache(cache, span, op.layer == kNone ? 0 : span.start, input, width + column, input,
                            2 * width + column);
            const bool has_next = op.layer != kNone && item + 1 < items && !int8_of(item + 1);
            attend(op, head, cache, batch, span, input, out, scratch,
                   has_next ? cache_of(item + 1).keys : cache.keys);
        }
    });
}

inline void store_cross(const Store& op, const Batch& batch, const Matrix& keys, const Matrix& values,
                        Threads threads) {
    const Size size = keys.width / op.heads, rows = std::ssize(batch.spans);
    const Size cost = 32 * std::ssize(batch.tokens) * keys.width;
    threads.for_each(rows, cost, [&](Size index) {
        const Span& span = batch.spans[index];
        if (std::ssize(span.row->cross) <= op.layer) span.row->cross.resize(op.layer + 1);
        span.row->cross[op.layer].reset(op.in_int8 ? 0 : op.heads, size, span.count);
        span.row->int8_layer(op.layer).assign(op.in_int8 ? op.heads : 0, {});
    });
    threads.for_each(op.heads * rows, cost, [&](Size item) {
        const Span& span = batch.spans[item / op.heads];
        const Size head = item % op.heads, column = head * size;
        if (op.in_int8)
            quantise_head(span.row->int8_cross[op.layer][head], size, span, keys, column, values, column);
        else write_cache(span.row->cross[op.layer].head(head), span, 0, keys, column, values, column);
    });
}
