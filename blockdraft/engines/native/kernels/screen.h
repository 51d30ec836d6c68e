// The full head's candidates at a fraction of its cost. A screen, in INT8 or FP16, estimates every logit.
// Only rows whose upper bound reaches the k-th best exact score are read from the table and scored again.
//
// Let x be a token's states and w a row's weights, which the screen rounds to x' and w'. Then
// x.w - x'.w' = x.(w - w') + (x - x').w', which is at most |x| |w - w'| + |x - x'| |w'| by Cauchy-Schwarz.

constexpr Size kMaxGroup = 96;  // So many reads' estimates are held at once.

// The log-sum-exp takes a row's exact logit if its estimate could move the result by this much.
constexpr float kMaxShift = 2e-5F;
constexpr Size kLikelyRows = 1024;  // It may score so many again before that counts against the screen.

// The bound on one token's errors.
struct Bound {
    Bound() = default;
    Bound(const Projection& screen, const float* states) : screen(&screen) {
        const Size width = round_up(screen.inputs, kPadding);
        thread_local Buffer<float> scratch;
        thread_local Block block;
        float* scaled = at_least(scratch, width);
        normalise(screen.norm, states, screen.inputs, scaled);
        const bool is_rounded = screen.format == Format::int8;
        if (is_rounded) block.reset(screen.format, 1, screen.inputs), block.quantise(0, scaled, false);
        Floats squares = {}, errors = {};
        for (Size at = 0; at < width; at += kLanes) {
            const Floats value = load(scaled + at),
                         lost = is_rounded ? value - block.dequantised(0, at) : Floats{};
            squares = fma(value, value, squares), errors = fma(lost, lost, errors);
        }
        norm = safe_norm(squares), error = safe_norm(errors);
        double sum = 0, magnitude = 0;
        for (Size at = 0; at < screen.inputs; ++at) {
            const double term = double(states[at]) * screen.means[at];
            sum += term, magnitude += std::abs(term);
        }
        offset = float(sum), slack = float(magnitude * double(width + 16) * 1.01 * kRoundoff);
    }

    // Returns it for a vector of rows. The last term is for the rounding as the bias and the bound are added.
    Floats at(Size first, Floats estimates) const {
        return fma(load(&screen->errors[first]), splat(norm),
                   fma(load(&screen->norms[first]), splat(error),
                       fma(abs(estimates), splat(8 * kRoundoff), splat(slack))));
    }

    const Projection* screen = nullptr;
    float norm = 0, error = 0;
    float offset = 0,
          slack = 0;  // The columns' means add the first to each logit, and the second to its bound.
};

// Turns one read's estimates into its answers.
class Refinement {
  public:
    // `peaks` has the highest upper bound of each segment. `estimates` has room up to a whole segment.
    Refinement(const Head& op, const Read& read, const float* states, const Bound& bound, float* estimates,
               std::span<const float> peaks)
        : op_(op), read_(read), states_(states), bound_(bound), estimates_(estimates), peaks_(peaks) {}

    // Returns false if that would take more of the screen's credit than is left.
    bool answer(Size candidates) {
        std::fill(estimates_ + op_.projection.outputs, estimates_ + peaks_.size() * kSegment, kExcluded);
        if (read_.log_sum_exp && !sum_exponentials()) return false;
        const std::vector<Size> named(read_.named.begin(), read_.named.end());
        score(named, [&](Size at, float logit) { read_.named_logits[at] = logit; });
        std::vector<Candidate> best(candidates);
        if (!choose(best)) return false;
        for (Size rank = 0; rank < candidates; ++rank)
            read_.best_ids[rank] = best[rank].id, read_.best_scores[rank] = best[rank].score;
        return true;
    }

  private:
    static constexpr float kExcluded = -1e37F;  // This is far below any estimate, and has a finite bound.
    static constexpr Size kTogether = 8;        // So many sums hide an FMA's latency.

    // Calls `take(index in ids, logit)`. Each sum goes in the order of `multiply_tile`, so it has the same
    // bits.
    template <class Take>
    void score(std::span<const Size> ids, const Take& take) const {
        thread_local Buffer<float> scratch[kTogether];
        const Table& weight = op_.packings->weight;
        for (Size first = 0; first < std::ssize(ids); first += kTogether) {
            const Size count = std::min(kTogether, std::ssize(ids) - first);
            const float* rows[kTogether];
            for (Size row = 0; row < kTogether; ++row)
                rows[row] = row < count ? weight.fetch(ids[first + row], scratch[row]) : rows[0];
            Floats sums[kTogether] = {};
            for (Size at = 0; at < weight.columns; ++at) {
#pragma GCC unroll 8
                for (Size row = 0; row < kTogether; ++row)
                    sums[row] = fma(splat(states_[at]), splat(rows[row][at]), sums[row]);
            }
            for (Size row = 0; row < count; ++row)
                take(first + row, sums[row][0] + op_.projection.bias[ids[first + row]]);
        }
    }

    // Calls `visit(row, upper bound, bound)` for each row whose upper bound reaches `floor`, which may rise.
    template <class Visit>
    void for_rows_reaching(const float& floor, const Visit& visit) const {
        for (Size start = 0; start < op_.projection.outputs; start += kSegment) {
            if (peaks_[start / kSegment] < floor) continue;
            const Size stop = std::min(start + kSegment, op_.projection.outputs);
            for (Size first = start; first < stop; first += kLanes) {
                const Floats estimates = load(estimates_ + first), bounds = bound_.at(first, estimates);
                const Floats uppers = estimates + bounds;
                if (!Isa::any_reach(uppers, splat(floor))) continue;
                for (Size lane = 0; lane < kLanes; ++lane)
                    if (uppers[lane] >= floor && estimates[lane] != kExcluded)
                        visit(first + lane, uppers[lane], bounds[lane]);
            }
        }
    }

    // Returns the log-sum-exp of the estimates, each less its bound if `lowered`.
    float total(bool lowered) const {
        std::vector<Exponentials> segments;
        alignas(kLine) float values[kSegment];
        for (Size start = 0; start < op_.projection.outputs; start += kSegment) {
            const Size count = std::min(kSegment, op_.projection.outputs - start);
            for (Size at = 0; at < count; at += kLanes) {
                const Floats estimates = load(estimates_ + start + at);
                store(values + at, lowered ? estimates - bound_.at(start + at, estimates) : estimates);
            }
            segments.push_back(exponentiate(values, count, values));
        }
        return log_sum_exp(segments);
    }

    // The unlikely rows keep their estimates, whose errors are far below their bounds, and mostly cancel. A
    // row whose bound is too wide for that is scored again, unless all such rows together could not matter.
    bool sum_exponentials() {
        const float least = total(true), wide = 0.01F * std::sqrt(float(op_.projection.inputs));
        Floats widest = {};
        for (Size at = 0; at < op_.projection.outputs; at += kLanes)
            widest = max(bound_.at(at, splat(least)), widest);
        const float parts = max_of(widest) < wide ? 2 * max_of(widest) : float(op_.projection.outputs);
        std::vector<Size> ids;
        for_rows_reaching(least + std::log(kMaxShift / parts), [&](Size id, float upper, float bound) {
            if (bound >= wide || std::exp(upper - least) * bound > kMaxShift) ids.push_back(id);
        });
        if (!op_.packings->spend(std::max<Size>(std::ssize(ids) - kLikelyRows, 0))) return false;
        score(ids, [&](Size at, float logit) { estimates_[ids[at]] = logit; });
        *read_.log_sum_exp = total(false);
        return true;
    }

    // Leaves a row out of later searches. Returns false if it does not exist, or is out already.
    bool exclude(Size id) {
        return 0 <= id && id < op_.projection.outputs &&
               std::exchange(estimates_[id], kExcluded) != kExcluded;
    }

    bool choose(std::vector<Candidate>& best) {
        const auto ban = [&](Size id) {
            if (exclude(id)) offer(best, {kBanned, id});
        };
        std::ranges::for_each(read_.banned, ban);
        for (Size id = 0; id < read_.allowed.start; ++id) ban(id);
        for (Size id = read_.allowed.stop; id < op_.projection.outputs; ++id) ban(id);
        std::vector<Candidate>
            penalised;  // A penalty keeps the order of logits, so it keeps a bound a bound.
        for (const int64_t id : read_.penalised) {
            if (id < 0 || id >= op_.projection.outputs) continue;
            const Floats estimates = load(estimates_ + id / kLanes * kLanes);
            const float upper = (estimates + bound_.at(id / kLanes * kLanes, estimates))[id % kLanes];
            if (exclude(id)) penalised.push_back({penalise(upper, op_.penalty), id});
        }
        std::vector<Size> ids;
        const auto offer_exactly = [&](float penalty) {
            score(ids, [&](Size at, float logit) { offer(best, {penalise(logit, penalty), ids[at]}); });
            ids.clear();
        };

        // The k highest bounds are scored first, since their exact scores rule out most of the rest.
        std::vector<Candidate> likeliest(best.size());
        for_rows_reaching(likeliest.back().score,
                          [&](Size id, float upper, float) { offer(likeliest, {upper, id}); });
        for (const Candidate candidate : likeliest)
            if (candidate.score > -kInfinity && exclude(candidate.id)) ids.push_back(candidate.id);
        offer_exactly(1);
        for (const Candidate candidate : penalised)
            if (candidate.score >= best.back().score) ids.push_back(candidate.id);
        offer_exactly(op_.penalty);
        for_rows_reaching(best.back().score, [&](Size id, float, float) { ids.push_back(id); });
        if (!op_.packings->spend(std::ssize(ids))) return false;
        offer_exactly(1);
        return true;
    }

    const Head& op_;
    const Read& read_;
    const float* states_;
    const Bound& bound_;
    float* estimates_;
    std::span<const float> peaks_;
};

// Returns false if the screen could not answer every read, or only at a loss.
inline bool screen_group(const Head& op, const Projection& screen, Size candidates,
                         std::span<const Read> reads, const Matrix& input, Threads threads) {
    const Size count = std::ssize(reads), stride = round_up(screen.outputs, kSegment) + kSteps;
    const Matrix states = states_of(op, reads, input);
    std::vector<Bound> bounds(count);
    for (Size index = 0; index < count; ++index) {
        bounds[index] = Bound(screen, states.row(index));
        if (!(bounds[index].norm + bounds[index].slack < HeadPackings::kMaxNorm)) return false;
    }
    const Product product(screen, states, count, kSegment);
    thread_local Buffer<float> buffer;
    float* estimates = at_least(buffer, count * stride);
    std::vector<float> peaks(count * product.runs);
    std::atomic<bool> pays = true;
    product.for_items(threads, [&](Block& block, Size first_read, Size item, const Items&) {
        const Size segment = item % product.runs, start = segment * kSegment,
                   stop = std::min(start + kSegment, screen.outputs);
        float* rows = estimates + first_read * stride;
        for (Size panel = start / kPanel; panel * kPanel < stop; ++panel)
            product.project(
                block, panel, panel_at(screen, panel + 1),
                [=](Size read, Size at, Floats values) { store(rows + read * stride + at, values); });
        for (Size index = first_read; index < first_read + block.tokens; ++index, rows += stride) {
            const Bound bound = bounds[index];
            Floats peak = splat(-kInfinity);
            for (Size at = start; at < stop; at += kLanes) {
                const Floats values = load(rows + at) + bound.offset;
                store(rows + at, values);
                peak = max(values + bound.at(at, values), peak);
            }
            peaks[index * product.runs + segment] = max_of(peak);
        }
    });
    // Scoring a row again takes as long as the full head takes to read 32 rows, or to multiply by 256.
    op.packings->earn(screen.outputs / 32 + count * screen.outputs / 256);
    threads.for_each(count, product.cost, [&](Size index) {
        Refinement refinement(op, reads[index], states.row(index), bounds[index], estimates + index * stride,
                              std::span(peaks).subspan(index * product.runs, product.runs));
        if (pays && !refinement.answer(candidates)) pays = false;
    });
    return pays;
}

// Returns how many of the reads it has answered. The rest, and all later ones, are left to the full head.
inline Size screen(const Head& op, Size candidates, std::span<const Read> reads, const Matrix& input,
                   Threads threads) {
    HeadPackings& packings = *op.packings;
    if (!packings.screens) return 0;
    const bool sums =
        std::ranges::any_of(reads, [](const Read& read) { return read.log_sum_exp != nullptr; });
    const auto packed = packings.get(sums ? HeadPackings::fine : HeadPackings::coarse, threads);
    const Projection& screen = packed->projection;
    // A group's estimates take no more memory than the screen saves.
    const Size count = std::ssize(reads),
               size = ceil_div(count, ceil_div(count, std::clamp<Size>(screen.inputs / 4, 1, kMaxGroup)));
    for (Size done = 0; done < count; done += size) {
        const auto group = reads.subspan(done, std::min(size, count - done));
        if (packed->is_bounded && screen_group(op, screen, candidates, group, input, threads)) continue;
        packings.stop_screening();
        return done;
    }
    return count;
}
