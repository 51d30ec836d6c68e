// From a call's arguments to a batch that is safe to run. Tensors have the names and shapes of the contract.
#pragma once

#include <bit>

#include "builder.h"

namespace blockdraft {

// Holds rows for one call, since two calls on one row would corrupt its cache.
class Claim {
  public:
    explicit Claim(const std::vector<Row*>& rows) {
        rows_.reserve(rows.size());
        for (Row* row : rows)
            if (row && !row->is_running.exchange(true)) rows_.push_back(row);
        if (rows.empty() || rows_.size() != rows.size()) {
            release();
            require(false, "a batch needs rows, each of them once");
        }
    }
    ~Claim() { release(); }

  private:
    void release() {
        for (Row* row : rows_) row->is_running = false;
    }

    std::vector<Row*> rows_;
};

inline void add_span(const Program& program, Batch& batch, Row* row, const std::vector<Size>& ids,
                     Size start) {
    const Size count = std::ssize(ids);
    require(0 < count && count < kMaxSize, "a row has no tokens");
    batch.spans.push_back({row, std::ssize(batch.tokens), count, start});
    for (Size at = 0; at < count; ++at) {
        require(0 <= ids[at] && ids[at] < program.vocabulary, "a token is not in the vocabulary");
        batch.tokens.push_back(
            {ids[at], start + at, start + (ids[at] == program.mask_token ? count : at + 1), {}});
    }
}

// `given` and `states` are [1, tokens, width], for a program that has an input or an output.
inline void encode(const Program& program, const std::vector<Row*>& rows, const nb::dict& arrays) {
    require(!program.final_head() && !program.cached, "this is not an encoder");
    const Claim claim(rows);
    Batch batch;
    for (Row* row : rows) add_span(program, batch, row, row->source_ids, 0);
    const char* input = arrays.contains("source_features") ? "source_features" : "verifier_states";
    const Cells<const float> given(arrays, input, 1, std::ssize(batch.tokens));
    const Cells<float> states(arrays, "encoder_states", 1, std::ssize(batch.tokens));
    require(given.width == program.input_width && states.width == program.output_width,
            "encoder states have the wrong width");
    batch.input = given.at(0, 0), batch.output = states.at(0, 0);
    const Threads threads = program.threads();
    const nb::gil_scoped_release unlocked;
    program.kernels.run(program.steps, batch, threads);
}

inline void require_caches(const Program& program, Row& row, Size start) {
    const auto suits = [&row, length = std::ssize(row.source_ids)](const Program::CacheShape& shape) {
        if (const auto& heads = row.int8_layer(shape.layer); shape.in_int8 && !heads.empty())
            return std::ssize(heads) == shape.heads && heads[0].size == shape.head_size &&
                   std::ranges::all_of(heads, [&](const Int8Head& head) { return head.length == length; });
        return shape.layer < std::ssize(row.cross) &&
               row.cross[shape.layer].has_shape(shape.heads, shape.head_size) &&
               row.cross[shape.layer].length == length;
    };
    require(std::ranges::all_of(program.cross_caches, suits), "a row was not encoded for this decoder");
    require(0 <= start && start <= row.length, "a block would leave a gap in the cache");
}

// A path has a bit for each slot that its token sees. Ancestors lie in order, so the position is their count.
inline void apply_path(Token& token, const nb::bytes& path, Size slots) {
    const auto* bytes = static_cast<const uint8_t*>(path.data());
    for (Size index = 0; index < static_cast<Size>(path.size()); ++index)
        for (unsigned bits = bytes[index]; bits; bits &= bits - 1)
            token.slots.push_back(8 * index + std::countr_zero(bits));
    require(!token.slots.empty(), "a token sees no slot");
    require(token.slots.back() < slots, "a token sees a slot outside the cache");
    token.end = token.slots.back() + 1;
    token.position = std::ssize(token.slots) - 1;
    if (token.end == std::ssize(token.slots)) token.slots.clear();
}

inline void run_decoder(const Program& program, const Batch& batch, Threads threads) {
    program.kernels.run(program.steps, batch, threads);
    for (const Span& span : batch.spans) span.row->length = span.start + span.count;
}

inline const Head* decoder_head(const Program& program) {
    require(program.final_head() && !program.stores && !program.input_width && !program.output_width,
            "this is not a decoder");
    return program.final_head();
}

inline Ranges checked_ranges(const Head& head, const int64_t* bounds) {
    const Size vocabulary = head.projection.outputs, first_timestamp = vocabulary - head.timestamps.outputs;
    const Ranges ranges{bounds[0], bounds[1], bounds[2], bounds[3]};
    const bool has_timestamps = ranges.timestamp_start < ranges.timestamp_stop;
    require(0 <= ranges.start && ranges.start <= ranges.stop &&
                ranges.stop <= (has_timestamps ? first_timestamp : vocabulary) &&
                (!has_timestamps ||
                 (first_timestamp <= ranges.timestamp_start && ranges.timestamp_stop <= vocabulary)),
            "a range of tokens is out of place");
    return ranges;
}

// The head predicts after every token, or after those that `reads` names. Other cells of the outputs are not
// written. A row that is given no paths is a chain. `wanted` is [rows, 2]: whether a row needs its
// log-sum-exp, and whether it needs all its logits.
inline void decode(const Program& program, const std::vector<Row*>& rows,
                   const std::vector<std::vector<Size>>& blocks, const std::vector<Size>& starts,
                   const std::vector<std::vector<nb::bytes>>& paths, const nb::dict& inputs,
                   const nb::dict& outputs) {
    const Head* head = decoder_head(program);
    require(blocks.size() == rows.size() && starts.size() == rows.size(),
            "each row needs a block and a start");
    const Claim claim(rows);
    const Size count = std::ssize(rows), vocabulary = head->projection.outputs;
    const Cells<int64_t> ids(outputs, "best_ids", count, kAny);
    const Size columns = ids.columns;
    const auto output = [&](const char* name) { return Cells<float>(outputs, name, count, columns); };
    const auto list = [&](const char* name) { return Cells<const int64_t>(inputs, name, count, columns); };
    const auto scores = output(head->gives_probs ? "best_chances" : "best_scores"),
               totals = output("log_sum_exp");
    const auto named_logits = output("named_logits"), states = output("hidden_states"),
               logits = output("logits"), alignment = output("alignment");
    const auto reads = list("reads"), banned = list("banned"), penalised = list("penalised"),
               named = list("named_ids"), ranges = list("allowed_ranges");
    const Cells<const int64_t> wanted(inputs, "wanted", count, 2);
    require(columns && ids.width && (!wanted || wanted.width == 1) && scores.width == ids.width &&
                named_logits.width == named.width && (!states || states.width == head->projection.inputs) &&
                (!logits || logits.width == vocabulary) && (!reads || reads.width == 1) &&
                (!ranges || ranges.width == 4),
            "an output has the wrong width");

    Batch batch;
    batch.candidates = ids.width;
    batch.alignment_share = 1 / float(std::max<Size>(program.alignment_head_count, 1));
    for (Size row = 0; row < count; ++row) {
        require_caches(program, *rows[row], starts[row]);
        require(!alignment || alignment.width == std::ssize(rows[row]->source_ids),
                "an alignment does not have its source's length");
        add_span(program, batch, rows[row], blocks[row], starts[row]);
        const Span& span = batch.spans.back();
        require(reads || span.count <= columns, "a block is wider than the outputs");
        if (row < std::ssize(paths) && !paths[row].empty()) {
            require(std::ssize(paths[row]) == span.count, "each token of a tree needs a path");
            for (Size at = 0; at < span.count; ++at)
                apply_path(batch.tokens[span.first + at], paths[row][at], span.start + span.count);
        }
        for (Size column = 0; column < (reads ? columns : span.count); ++column) {
            const Size at = reads ? *reads.at(row, column) : column;
            require(0 <= at && at < span.count, "a read is outside its block");
            for (const int64_t id : named.list(row, column))
                require(0 <= id && id < vocabulary, "a named token is not in the vocabulary");
            batch.reads.push_back({span.first + at, rows[row], banned.list(row, column),
                                   penalised.list(row, column), named.list(row, column), ids.at(row, column),
                                   scores.at(row, column), totals.at(row, column),
                                   named_logits.at(row, column), states.at(row, column),
                                   logits.at(row, column), alignment.at(row, column)});
            std::ranges::fill(alignment.list(row, column), 0.F);
            if (ranges) batch.reads.back().allowed = checked_ranges(*head, ranges.at(row, column));
            if (wanted && !*wanted.at(row, 0)) batch.reads.back().log_sum_exp = nullptr;
            if (wanted && !*wanted.at(row, 1)) batch.reads.back().logits = nullptr;
        }
    }
    const Threads threads = program.threads();
    const nb::gil_scoped_release unlocked;
    run_decoder(program, batch, threads);
}

// Copies self-attention entries from slots to others, in the order given.
inline void move_slots(Row& row, const std::vector<std::pair<Size, Size>>& moves) {
    const Claim claim({&row});
    for (LayerCache& layer : row.own) {
        for (Size index = 0; index < layer.heads(); ++index) {
            const HeadCache head = layer.head(index);
            for (const auto& [from, to] : moves) {
                require(0 <= to && to < from && from < head.length, "a slot is outside the cache");
                head.move(from, to);
            }
        }
    }
}

}  // namespace blockdraft
