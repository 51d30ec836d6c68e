// A whole draft in one call: each run of the decoder is fed the best token of the run before.
#pragma once

#include "calls.h"

namespace blockdraft {

// These are the fields of `ChainLimits`, which `engines/base.py` describes.
using ChainLimits = std::tuple<Size, double, double, double, std::vector<Size>>;
using Prediction = std::pair<std::vector<int64_t>, std::vector<float>>;

constexpr double kMaxConfidence = 0.99;

// Turns the candidates' logits, which descend, into their shares of a softmax.
inline void soften(std::vector<float>& scores, float temperature) {
    float sum = 0;
    const float best = scores[0];
    for (float& score : scores) sum += score = std::exp((score - best) / temperature);
    for (float& score : scores) score /= sum;
}

// Returns whether the chain goes on after this prediction.
inline bool advance(ChainLimits& limits, const Prediction& prediction, Size vocabulary) {
    auto& [steps, prob, odds_factor, rival, final_tokens] = limits;
    const double confidence = std::min<double>(prediction.second[0], kMaxConfidence), odds = confidence * odds_factor;
    const double before = std::exchange(prob, prob * odds / (odds + 1 - confidence));
    if (rival >= 0 && prediction.second.size() > 1)
        rival = std::max(rival, (before - prob) * prediction.second[1] / (1 - confidence));
    const Size token = prediction.first[0];
    return --steps > 0 && prob >= rival && 0 <= token && token < vocabulary && !std::ranges::count(final_tokens, token);
}

// Returns each row's predictions. All stop once the path probabilities of those that go on sum to less than
// `threshold`. A head that gives logits has them softened at `temperature`.
inline std::vector<std::vector<Prediction>> draft(const Program& program, const std::vector<Row*>& rows,
                                                  std::vector<std::vector<Size>> blocks, std::vector<Size> starts,
                                                  std::vector<ChainLimits> limits, double threshold,
                                                  Size candidates, float temperature) {
    const Head* head = decoder_head(program);
    require(blocks.size() == rows.size() && starts.size() == rows.size() && limits.size() == rows.size(),
            "each row needs a block, a start and limits");
    require(0 < candidates && candidates <= 1024, "the number of candidates is out of range");
    const Claim claim(rows);
    std::vector<size_t> growing;
    for (size_t row = 0; row < rows.size(); ++row) {
        require_caches(program, *rows[row], starts[row]);
        require(std::get<0>(limits[row]) < kMaxSize, "a draft is too long");
        growing.push_back(row);
    }
    std::vector<std::vector<Prediction>> chains(rows.size());
    const Threads threads = program.threads();
    const nb::gil_scoped_release unlocked;
    for (double total = threshold; !growing.empty() && total >= threshold;) {
        Batch batch;
        batch.candidates = candidates;
        for (const size_t row : growing) {
            add_span(program, batch, rows[row], blocks[row], starts[row]);
            auto& [ids, scores] = chains[row].emplace_back(candidates, candidates);
            batch.reads.push_back({std::ssize(batch.tokens) - 1, rows[row], {}, {}, {}, ids.data(), scores.data()});
        }
        program.kernels.run(program.steps, batch, threads);
        total = 0;
        std::vector<size_t> extended;
        for (const size_t row : growing) {
            Prediction& prediction = chains[row].back();
            if (!head->gives_probs) soften(prediction.second, temperature);
            rows[row]->length = starts[row] += std::ssize(blocks[row]);
            blocks[row] = {prediction.first[0]};
            if (!advance(limits[row], prediction, program.vocabulary)) continue;
            extended.push_back(row);
            total += std::get<1>(limits[row]);
        }
        growing = extended;
    }
    return chains;
}

}  // namespace blockdraft
