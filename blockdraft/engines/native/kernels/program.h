// A graph as a list of fused operations, and the batch that it runs on. Operation i makes value i.
#pragma once

#include <cmath>
#include <cstring>
#include <optional>
#include <span>
#include <variant>

#include "cache.h"
#include "weights.h"

namespace blockdraft {

constexpr Size kNone = -1;
// From this length on, the 4-bit drafter reads a copy of the cache in INT8. That pays for speech, but it did
// not for articles, of up to 1,024 tokens.
constexpr Size kLongSource = 1200;

enum class Activation : uint8_t { none, relu, gelu, gelu_tanh, silu };

// Adds a row of `table` to `input`, if there is one.
struct Lookup {
    Size input;
    Table table;
    bool by_position;  // or else by token; positions past the table share its last row
    float scale;
    Size skipped_token;  // keeps its input as it is
    bool replaces;       // the other tokens' input, rather than adding to it
};

// Puts a token's columns between the last `before` of the token before it and the first `after` of the next.
struct Unfold {
    Size input, before, after;
};

struct Normalise {
    Size input;
    Norm norm;
};

// activation(projection(input)) * gate + residual
struct Linear {
    Size input, gate, residual;
    Activation activation;
    Projection projection;
};

struct Attention {
    Size input;  // queries; for self-attention, keys and values follow them
    bool is_cross;
    Size layer;  // of the cache; without one, the tokens of a row all see each other
    Size heads, head_size;
    float scale;
    Table relative_bias;  // [heads, 2 * reach + 1], by key position minus query position
    bool in_int8;         // A decoder then reads a source in INT8 if it is stored so, or is long.
    std::vector<Size> alignment_heads = {};
};

// Fills a layer of the cross-attention cache.
struct Store {
    Size keys, values, layer, heads;
    bool in_int8;
};

struct Input {};  // features of speech, or the verifier's encoder states

struct Output {
    Size input;
};

// The source's positions compete with a shortlist in one softmax, and stand for their tokens.
struct Pointer {
    Size layer;                          // of the cross-attention cache, whose one head holds the keys
    std::vector<Size> shortlist, slots;  // each output's token, and the reverse
    float follow_bonus;
    Size max_token;
};

struct Head {
    Size input;
    Projection projection;
    float scale, penalty;  // of the input, and for repetitions
    Table unquantised;     // to score an integer weight's candidates again
    bool gives_probs;      // in place of logits
    std::optional<Pointer> pointer = {};
    Projection timestamps = {};  // These are the vocabulary's last rows again, never quantised.
    std::shared_ptr<HeadPackings> packings =
        {};  // A screened head has these, and `projection` has no panels.
};

using Operation = std::variant<Lookup, Unfold, Normalise, Linear, Attention, Store, Input, Output, Head>;

struct Step {
    Operation operation;
    Size width, last_use;  // of its value
};

struct Token {
    Size id, position;
    Size end;                 // it sees no slot from here on
    std::vector<Size> slots;  // those that it sees, unless it sees all before `end`
};

// A row's tokens in the batch. They are written to the slots from `start` on.
struct Span {
    Row* row;
    Size first, count, start;
};

// `ALLOWED_RANGES` in `bundle/contract.py` describes these.
struct Ranges {
    Size start = 0, stop = std::numeric_limits<int32_t>::max(), timestamp_start = 0, timestamp_stop = 0;
};

// A token after which the head predicts, and where the answers go. One that is not wanted is null.
struct Read {
    Size token;
    Row* row;
    std::span<const int64_t> banned, penalised, named;
    int64_t* best_ids;
    float *best_scores, *log_sum_exp = nullptr, *named_logits = nullptr, *hidden_states = nullptr,
                        *logits = nullptr;
    float* alignment = nullptr;  // Each alignment head adds its attention, times `Batch::alignment_share`.
    Ranges allowed = {};
};

struct Batch {
    std::vector<Token> tokens;
    std::vector<Span> spans;
    std::vector<Read> reads;
    Size candidates = 0;
    float alignment_share = 0;
    const float* input = nullptr;  // these two are [tokens, width]
    float* output = nullptr;
};

// The kernels as compiled for one instruction set.
struct Kernels {
    const char* name;
    Format (*narrowest_format)(const Table&, Threads);
    HeadPackings::Pack pack;
    void (*run)(const std::vector<Step>&, const Batch&, Threads);
};

extern const Kernels kAmx, kAvx512, kAvx2, kNeonDotprod, kNeon, kPortable;

}  // namespace blockdraft
