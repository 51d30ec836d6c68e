// The output projection, with the rules, the best candidates and the log-sum-exp. Logits are made and
// reduced a segment at a time. Segments do not depend on the threads, and so neither does any result.

constexpr Size kRescored =
    16;  // quantised candidates, at least; the sum takes the new logits of just so many

// `logits` are those of the `count` tokens from `first` on, and have room for two segments.
inline Exponentials reduce_segment(const Head& op, const Read& read, float* logits, Size first, Size count,
                                   std::span<Candidate> best) {
    const auto is_here = [&](int64_t id) { return first <= id && id < first + count; };
    Exponentials total{};
    if (read.log_sum_exp) total = exponentiate(logits, count, logits + kSegment);
    if (read.logits) std::copy_n(logits, count, read.logits + first);
    for (size_t at = 0; at < read.named.size(); ++at)
        if (is_here(read.named[at])) read.named_logits[at] = logits[read.named[at] - first];
    if (!read.penalised.empty()) std::copy_n(logits, count, logits + kSegment);  // an id may be listed twice
    for (const int64_t id : read.penalised)
        if (is_here(id)) logits[id - first] = penalise(logits[kSegment + id - first], op.penalty);
    for (const int64_t id : read.banned)
        if (is_here(id)) logits[id - first] = kBanned;
    fill_outside(read.allowed.start - first, read.allowed.stop - first, {logits, size_t(count)}, kBanned);
    for (Size start = 0; start < count; start += kLanes) {
        if (!Isa::any_reach(load(logits + start), splat(best.back().score))) continue;
        for (Size at = start; at < std::min(start + kLanes, count); ++at)
            offer(best, {logits[at], first + at});
    }
    return total;
}

inline float unquantised_logit(const Head& op, const float* states, Size id) {
    thread_local Buffer<float> scratch;
    const Size width = op.unquantised.columns, whole = width / kLanes * kLanes;
    float* row = at_least(scratch, width);
    read_row(op.unquantised, id, row);
    Floats sums = {};
    for (Size at = 0; at < whole; at += kLanes) sums = fma(load(row + at), load(states + at), sums);
    float logit = sum_of(sums) + op.projection.bias[id];
    for (Size at = whole; at < width; ++at) logit += row[at] * states[at];
    return logit;
}

// Most of a quantised model's error arises in this projection, so it only picks the candidates.
inline void rescore(const Head& op, const Read& read, const float* states, std::vector<Candidate>& best) {
    std::vector<Candidate> fine(best.size());
    float change = 0;
    for (Size rank = 0; rank < std::ssize(best); ++rank) {
        Candidate candidate = best[rank];
        if (candidate.score > kBanned) {
            const bool is_penalised = std::ranges::count(read.penalised, candidate.id);
            const float logit = unquantised_logit(op, states, candidate.id);
            const float coarse = is_penalised ? penalise(candidate.score, 1 / op.penalty) : candidate.score;
            if (read.log_sum_exp && rank < kRescored)
                change += std::exp(logit - *read.log_sum_exp) - std::exp(coarse - *read.log_sum_exp);
            candidate.score = is_penalised ? penalise(logit, op.penalty) : logit;
        }
        offer(fine, candidate);
    }
    best = fine;
    if (read.log_sum_exp) *read.log_sum_exp += std::log1p(change);
    for (size_t at = 0; at < read.named.size(); ++at)
        read.named_logits[at] = unquantised_logit(op, states, read.named[at]);
}

// Turns the shortlist's best logits into probabilities, and offers the source's tokens beside them.
// A source position also gets its token's probability in the shortlist, whose logit was named.
inline void pointer_softmax(const Pointer& pointer, const Read& read, Size current, const float* states,
                            std::vector<Candidate>& best) {
    thread_local Block block;
    const HeadCache keys = read.row->cross[pointer.layer].head(0);
    const std::vector<Size>& source = read.row->source_ids;
    Buffer<float> scores(round_up(keys.length, kPadding));
    block.reset(Format::fp32, 1, keys.size);
    block.write(0, states);
    score_keys(block, keys, keys.length, scores.data(), 0);
    for (Size at = 0; at < keys.length; ++at)
        if (source[std::max<Size>(at - 1, 0)] == current) scores[at] += pointer.follow_bonus;
    const Exponentials parts[] = {exponentiate(scores.data(), keys.length, scores.data()),
                                  {*read.log_sum_exp, 1}};
    const float total = *read.log_sum_exp = log_sum_exp(parts), factor = std::exp(parts[0].peak - total);
    for (Candidate& candidate : best)
        candidate = {std::exp(candidate.score - total), pointer.shortlist[candidate.id]};
    for (Size at = 0; at < keys.length; ++at)
        offer(best, {scores[at] * factor + std::exp(read.named_logits[at] - total),
                     std::min(source[at], pointer.max_token)});
}

// What a drafter's head needs besides what its caller asks for.
struct DraftScratch {
    void attach(const Head& op, Read& read) {
        read.log_sum_exp = &total;
        if (!op.pointer) return;
        for (const Size id : read.row->source_ids)
            slots.push_back(id < std::ssize(op.pointer->slots) ? op.pointer->slots[id] : kNone);
        logits.assign(slots.size(), -kInfinity);
        read.named = slots, read.named_logits = logits.data();
    }

    float total = 0;
    std::vector<int64_t> slots;
    std::vector<float> logits;
};

// Answers the reads from every logit of `projection`.
inline void score_all(const Head& op, const Projection& projection, const Batch& batch, std::span<Read> reads,
                      const Matrix& input, Threads threads) {
    const Size count = std::ssize(reads), outputs = projection.outputs;
    const Size kept = std::max(batch.candidates, op.unquantised.data ? kRescored : 0);
    const Matrix states = states_of(op, reads, input);
    std::vector<DraftScratch> scratch(op.gives_probs ? count : 0);
    for (size_t index = 0; index < scratch.size(); ++index) scratch[index].attach(op, reads[index]);

    const Product product(projection, states, count, kSegment);
    const Size parts = std::min(product.items, threads.count), stride = 2 * kSegment + kSteps;
    std::vector<Candidate> found(parts * count * kept);
    std::vector<Exponentials> sums(count * product.runs);
    const auto found_by = [&](Size part, Size index) {
        return std::span(found).subspan((part * count + index) * kept, kept);
    };
    product.for_items(threads, [&](Block& block, Size first_read, Size item, const Items& own) {
        float* logits = at_least(per_thread<Buffer<float>, Head>(), product.block_tokens * stride);
        const Size segment = item % product.runs, start = segment * kSegment,
                   size = std::min(kSegment, outputs - start);
        const auto keep = [=](Size read, Size at, Floats values) {
            store(logits + read * stride + at - start, values);
        };
        for (Size panel = start / kPanel; panel * kPanel < start + size; ++panel)
            product.project(block, panel, panel_at(projection, panel + 1), keep);
        for (Size at = 0, index = first_read; at < block.tokens; ++at, ++index)
            sums[index * product.runs + segment] = reduce_segment(op, reads[index], logits + at * stride,
                                                                  start, size, found_by(own.part, index));
    });

    threads.for_each(count, count * kept * input.width, [&](Size index) {
        const Read& read = reads[index];
        std::vector<Candidate> best(kept);
        for (Size part = 0; part < parts; ++part)
            for (const Candidate candidate : found_by(part, index)) offer(best, candidate);
        if (read.log_sum_exp)
            *read.log_sum_exp = log_sum_exp(std::span(sums).subspan(index * product.runs, product.runs));
        if (op.pointer)
            pointer_softmax(*op.pointer, read, batch.tokens[read.token].id, states.row(index), best);
        else if (op.unquantised.data) rescore(op, read, states.row(index), best);
        for (Size rank = 0; rank < batch.candidates; ++rank) {
            const bool is_logit = op.gives_probs && !op.pointer;
            read.best_scores[rank] =
                is_logit ? std::exp(best[rank].score - *read.log_sum_exp) : best[rank].score;
            read.best_ids[rank] = best[rank].id;
        }
    });
}

// A log-sum-exp comes from the head that its own read needs, so it never depends on the batch. Any head gives
// the same candidates, so a read that needs only those joins the others.
inline void head(const Head& op, const Batch& batch, const Matrix& input, Threads threads) {
    std::vector<Read> reads = batch.reads;
    for (const Read& read : reads)
        if (read.hidden_states) std::copy_n(input.row(read.token), input.width, read.hidden_states);
    if (!op.packings) return score_all(op, op.projection, batch, reads, input, threads);

    const auto needs_full = [&](const Read& read) {
        return read.logits || (read.log_sum_exp && op.projection.format != Format::fp32);
    };
    const bool runs_full = std::ranges::any_of(reads, needs_full);
    const auto others = std::partition(reads.begin(), reads.end(), [&](const Read& read) {
        return !needs_full(read) && (read.log_sum_exp || !runs_full);
    });
    const std::span screened(reads.begin(), others);
    const Size answered = screened.empty() ? 0 : screen(op, batch.candidates, screened, input, threads);
    if (answered == std::ssize(reads)) return;
    const auto full = op.packings->get(HeadPackings::full, threads);
    score_all(op, full->projection, batch, std::span(reads).subspan(answered), input, threads);
}
