// What only a model of speech needs: its rule for timestamps, and the attention that times its words.

// `logits` are the timestamps', with room up to a whole vector. The read has its best other tokens already.
inline void weigh_timestamps(const Head& op, const Read& read, Size candidates, float* logits) {
    const Size count = op.timestamps.outputs, first = op.projection.outputs - count;
    const auto is_here = [&](int64_t id) { return first <= id && id < first + count; };
    thread_local Buffer<float> scratch;
    float* spare = at_least(scratch, round_up(count, kPadding));
    std::copy_n(logits, count, spare);  // An id may be listed twice.
    for (const int64_t id : read.penalised)
        if (is_here(id)) logits[id - first] = penalise(spare[id - first], op.penalty);
    for (const int64_t id : read.banned)
        if (is_here(id)) logits[id - first] = kBanned;
    const Size start = read.allowed.timestamp_start - first, stop = read.allowed.timestamp_stop - first;
    fill_outside(start, stop, {logits, size_t(count)}, kBanned);
    const Exponentials total[] = {exponentiate(logits, count, spare)};
    const bool is_outweighed = log_sum_exp(total) > read.best_scores[0];
    std::vector<Candidate> best(candidates);
    for (Size rank = 0; rank < candidates; ++rank)
        best[rank] = {is_outweighed ? kBanned : read.best_scores[rank], read.best_ids[rank]};
    for (Size at = start; at < stop; ++at) offer(best, {logits[at], first + at});
    for (Size rank = 0; rank < candidates; ++rank)
        read.best_scores[rank] = best[rank].score, read.best_ids[rank] = best[rank].id;
}

// The head has left the timestamps out of the candidates, since only their exact sum says whether they win.
inline void offer_timestamps(const Head& op, const Batch& batch, const Matrix& input, Threads threads) {
    std::vector<Read> reads;
    for (const Read& read : batch.reads)
        if (read.allowed.timestamp_start < read.allowed.timestamp_stop) reads.push_back(read);
    if (reads.empty()) return;
    const Matrix states = states_of(op, reads, input);
    Matrix logits(std::ssize(reads), op.timestamps.outputs);
    const Product product(op.timestamps, states, std::ssize(reads), kPanel);
    product.for_items(threads, [&](Block& block, Size first, Size item, const Items&) {
        const Size panel = item % product.runs;
        product.project(
            block, panel, panel_at(op.timestamps, panel + 1),
            [&](Size read, Size at, Floats values) { store(logits.row(first + read) + at, values); });
    });
    for (Size index = 0; index < std::ssize(reads); ++index)
        weigh_timestamps(op, reads[index], batch.candidates, logits.row(index));
}

// Writes one query's score for each of the source's slots, and as many more as fill a chunk.
inline void score_source(const Attention& op, Row& row, Size head, const float* query, float* scores) {
    Block block;
    if (Int8Head* source = int8_source(op, row, head)) {
        quantise_queries(block, *source, query, 0, 1, op.scale);
        for (Size first = 0; first < source->length; first += kChunk)
            score_chunk(block, *source, first, scores + first);
        for (Size at = 0; at < source->length; at += kLanes)
            store(scores + at, chunk_scores(*source, at, scores + at) * block.scales[0]);
        return;
    }
    const HeadCache cache = row.cross[op.layer].head(head);
    Buffer<float> scaled(cache.stride);
    for (Size at = 0; at < op.head_size; ++at) scaled[at] = query[at] * op.scale;
    block.reset(Format::fp32, 1, op.head_size);
    block.write(0, scaled.data());
    score_keys(block, cache, cache.length, scores, 0);
}

// Adds the attention of this layer's alignment heads to the reads that want it. Few passes do, so it scores
// the keys again rather than slow the others.
inline void align(const Attention& op, const Batch& batch, const Matrix& queries, Threads threads) {
    if (op.alignment_heads.empty() || batch.reads.empty() || !batch.reads[0].alignment) return;
    threads.for_each(std::ssize(batch.reads), Threads::kWorthSharing, [&](Size index) {
        const Read& read = batch.reads[index];
        const Size length = std::ssize(read.row->source_ids);
        Buffer<float> scores(round_up(length, kChunk));
        for (const Size head : op.alignment_heads) {
            score_source(op, *read.row, head, queries.row(read.token) + head * op.head_size, scores.data());
            const float share =
                batch.alignment_share / exponentiate(scores.data(), length, scores.data()).sum;
            for (Size at = 0; at < length; ++at) read.alignment[at] += scores[at] * share;
        }
    });
}
