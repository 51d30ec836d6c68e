// Whole drafts in one call. It grows the trees that `runtime/drafting/builder.py` grows a run at a time, by
// the same arithmetic, and that file describes the terms.
#pragma once

#include <numeric>

#include "calls.h"

namespace blockdraft {

using Tokens = std::vector<Size>;
using Children = std::vector<std::pair<Size, double>>;  // Tokens and their probabilities descend.

// These have the fields of the tuples of the same names in `engines/drafts.py`.
using Acceptance = std::tuple<double, double, double>;
using DraftPlan = std::tuple<Tokens, Size, Size, Size, bool, Tokens, nb::object>;
using GrownDraft = std::tuple<Tokens, std::vector<double>, Tokens, Size, double, Tokens>;

class DraftTree {
  public:
    DraftTree(Row* row, const DraftPlan& plan, const std::vector<Acceptance>& acceptances) : row(row) {
        std::tie(path, start_, room, group, is_branching_, final_tokens_, rules_) = plan;
        require(0 <= start_ && start_ < std::ssize(path) && 0 <= room && room < kMaxSize,
                "a draft's start or length is out of range");
        require(kNone <= group && group < std::ssize(acceptances), "a draft has no such estimate");
        if (group != kNone) std::tie(odds_factor_, floor_, std::ignore) = acceptances[group];
        cached_.assign(path.begin(), path.begin() + start_);
    }

    // Adds whatever the cache lacks of the path, which is at least its last token.
    void feed(const Program& program, Batch& batch) {
        const Size shared = std::ranges::mismatch(cached_, path).in2 - path.begin();
        start_ = std::min(shared, std::ssize(path) - 1);
        require_caches(program, *row, start_);
        add_span(program, batch, row, {path.begin() + start_, path.end()}, start_);
        cached_ = path, ++runs_;
    }

    // Given what may follow the path, drafts the frontier's likeliest token. Returns whether to go on.
    bool extend(std::span<const int64_t> ids, std::span<const float> probs, Size vocabulary) {
        if (std::isnan(std::accumulate(probs.begin(), probs.end(), 0.))) return prob = std::nan(""), false;
        Children children;
        if (rules_.is_none()) {
            for (size_t at = 0; at < ids.size() && (is_branching_ || children.empty()); ++at)
                if (0 <= ids[at] && ids[at] < vocabulary && !std::ranges::count(ids.first(at), ids[at]))
                    children.emplace_back(ids[at], std::min<double>(probs[at], kMaxConfidence));
        } else {
            const nb::gil_scoped_acquire locked;
            const auto allowed =
                rules_(path, Tokens(ids.begin(), ids.end()), std::vector(probs.begin(), probs.end()));
            require(nb::try_cast(allowed, children), "the rules did not return tokens with probabilities");
        }
        if (!children.empty()) push({0, std::ssize(tokens_) - 1, 0, std::move(children), path, 1, prob});
        return take_likeliest() && room > 0;
    }

    GrownDraft finish() {
        while (!std::isnan(prob) && room && take_likeliest()) continue;
        return {tokens_, confidences_, parents_, runs_, prob, cached_};
    }

    Row* row;
    Tokens path;
    Size room = 0, group = kNone;
    double prob = 1;

  private:
    static constexpr double kMaxConfidence = 0.99;

    struct Node {
        double cost;
        Size parent;
        double confidence;
        Children children;
        Tokens path;
        double rest, prob;
    };

    void push(Node node) {
        node.confidence = std::min(node.children[0].second / node.rest, node.rest == 1 ? 1 : kMaxConfidence);
        const double odds = node.confidence * odds_factor_;
        node.cost = -node.prob * (group == kNone ? node.confidence : odds / (odds + 1 - node.confidence));
        if (node.rest == 1 || group == kNone || -node.cost > floor_) frontier_.push_back(std::move(node));
    }

    bool take_likeliest() {
        while (!frontier_.empty()) {
            const auto best = std::ranges::min_element(
                frontier_, {}, [](const Node& node) { return std::pair(node.cost, node.parent); });
            Node node = std::move(*best);
            frontier_.erase(best);
            const auto [token, own] = node.children[0];
            tokens_.push_back(token), confidences_.push_back(node.confidence),
                parents_.push_back(node.parent);
            if (node.children.size() > 1 && 0 < own && own < node.rest)
                push({0,
                      node.parent,
                      0,
                      {node.children.begin() + 1, node.children.end()},
                      node.path,
                      node.rest - own,
                      node.prob + node.cost});
            if (std::ranges::count(final_tokens_, token)) continue;
            path = std::move(node.path), prob = -node.cost, --room;
            path.push_back(token);
            return true;
        }
        return false;
    }

    Size start_ = 0, runs_ = 0;
    bool is_branching_ = false;
    double odds_factor_ = 1, floor_ = 0;
    nb::handle rules_;  // The plan outlives the tree.
    Tokens final_tokens_, cached_, tokens_, parents_;
    std::vector<double> confidences_;
    std::vector<Node> frontier_;
};

// Turns the candidates' logits, which descend, into their shares of a softmax.
inline void soften(std::span<float> scores, float temperature) {
    float sum = 0;
    const float best = scores[0];
    for (float& score : scores) sum += score = std::exp((score - best) / temperature);
    for (float& score : scores) score /= sum;
}

// A head that gives logits has them softened at `temperature`.
inline std::vector<GrownDraft> draft(const Program& program, const std::vector<Row*>& rows,
                                     const std::vector<DraftPlan>& plans,
                                     const std::vector<Acceptance>& acceptances, Size candidates,
                                     Size vocabulary, float temperature) {
    const Head* head = decoder_head(program);
    require(plans.size() == rows.size(), "each row needs a plan");
    require(0 < candidates && candidates <= 1024, "the number of candidates is out of range");
    const Claim claim(rows);
    std::vector<DraftTree> trees;
    trees.reserve(rows.size());
    std::vector<DraftTree*> growing;
    for (size_t row = 0; row < rows.size(); ++row)
        if (trees.emplace_back(rows[row], plans[row], acceptances).room) growing.push_back(&trees.back());
    std::vector<int64_t> ids(rows.size() * candidates);
    std::vector<float> scores(ids.size());
    const Size first_timestamp = head->projection.outputs - head->timestamps.outputs;
    const Threads threads = program.threads();
    const nb::gil_scoped_release unlocked;
    while (!growing.empty()) {
        Batch batch;
        batch.candidates = candidates;
        for (DraftTree* tree : growing) {
            tree->feed(program, batch);
            const Size at = std::ssize(batch.reads) * candidates;
            batch.reads.push_back(
                {std::ssize(batch.tokens) - 1, tree->row, {}, {}, {}, &ids[at], &scores[at]});
            if (head->timestamps.outputs)  // The rules then drop whatever is out of place.
                batch.reads.back().allowed = {0, first_timestamp, first_timestamp, head->projection.outputs};
        }
        run_decoder(program, batch, threads);
        std::vector<double> totals(acceptances.size());
        std::vector<DraftTree*> extended;
        for (size_t index = 0; index < growing.size(); ++index) {
            DraftTree* tree = growing[index];
            const std::span probs(batch.reads[index].best_scores, size_t(candidates));
            if (!head->gives_probs) soften(probs, temperature);
            if (!tree->extend({batch.reads[index].best_ids, probs.size()}, probs, vocabulary)) continue;
            extended.push_back(tree);
            if (tree->group != kNone) totals[tree->group] += tree->prob;
        }
        growing = extended;
        std::erase_if(growing, [&](const DraftTree* tree) {
            return tree->group != kNone && totals[tree->group] < std::get<2>(acceptances[tree->group]);
        });
    }
    std::vector<GrownDraft> drafts(trees.size());
    std::ranges::transform(trees, drafts.begin(), &DraftTree::finish);
    return drafts;
}

}  // namespace blockdraft
