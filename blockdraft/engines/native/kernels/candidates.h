// What every kind of head shares: the best candidates so far, the rules' scores, and the log-sum-exp.

constexpr Size kSegment = 512;
constexpr float kBanned = -1e9F;

struct Candidate {
    bool beats(Candidate other) const {
        return score > other.score || (score == other.score && id < other.id);
    }

    float score = -kInfinity;
    Size id = 0;
};

// Keeps `best` descending. NaN is never taken.
inline void offer(std::span<Candidate> best, Candidate candidate) {
    if (!candidate.beats(best.back())) return;
    size_t at = best.size() - 1;
    for (; at && candidate.beats(best[at - 1]); --at) best[at] = best[at - 1];
    best[at] = candidate;
}

inline void fill_outside(Size start, Size stop, std::span<float> scores, float value) {
    const auto place = [&](Size at) { return scores.begin() + std::clamp<Size>(at, 0, std::ssize(scores)); };
    std::fill(scores.begin(), place(start), value);
    std::fill(place(stop), scores.end(), value);
}

inline float penalise(float logit, float penalty) { return logit < 0 ? logit * penalty : logit / penalty; }

inline float log_sum_exp(std::span<const Exponentials> segments) {
    float peak = -kInfinity, sum = 0;
    for (const auto& segment : segments) peak = std::max(peak, segment.peak);
    for (const auto& segment : segments) sum += segment.sum * std::exp(segment.peak - peak);
    return peak + std::log(sum);
}

// Returns the head's input for each read.
inline Matrix states_of(const Head& op, std::span<const Read> reads, const Matrix& input) {
    Matrix states(std::ssize(reads), input.width);
    for (Size index = 0; index < std::ssize(reads); ++index)
        for (Size at = 0; at < input.width; at += kLanes)
            store(states.row(index) + at, load(input.row(reads[index].token) + at) * op.scale);
    return states;
}
