// A projection, with its norm and quantisation before it, and its activation and residual after it.

constexpr Size kBlockBytes = 320 << 10;  // of a block's inputs, which stay in the L2 cache beside two panels
constexpr Size kMaxTiles = 16;           // of a block
constexpr Size kSharedInputs = 10'000;

inline void normalise(const Norm& norm, const float* from, Size width, float* to) {
    const Size whole = width / kLanes * kLanes, padded = round_up(width, kPadding);
    float mean = 0, factor = 1;
    if (norm.kind == Norm::layer) {
        Floats sums = {};
        for (Size at = 0; at < width; at += kLanes) sums += load(from + at);
        mean = sum_of(sums) / float(width);
    }
    if (norm.kind != Norm::affine) {
        Floats squares = {};
        for (Size at = 0; at < whole; at += kLanes)
            squares = fma(load(from + at) - mean, load(from + at) - mean, squares);
        float total = sum_of(squares);
        for (Size at = whole; at < width; ++at) total += (from[at] - mean) * (from[at] - mean);
        factor = 1 / std::sqrt(total / float(width) + norm.epsilon);
    }
    for (Size at = 0; at < padded; at += kLanes)
        store(to + at, fma((load(from + at) - mean) * factor, load(&norm.weight[at]), load(&norm.bias[at])));
}

// A projection of some tokens, as items to share out: each is a block of tokens and a run of outputs.
class Product {
  public:
    Product(const Projection& projection, const Matrix& input, Size tokens, Size item_outputs)
        : runs(ceil_div(projection.outputs, item_outputs)),
          projection_(projection),
          input_(input),
          tokens_(tokens) {
        const Size height = tile_height(projection.format);
        const Size fitting = kBlockBytes / (lines_of(projection.format, projection.inputs) * kLine) / height;
        const Size blocks = ceil_div(tokens, std::clamp<Size>(fitting, 2, kMaxTiles) * height);
        block_tokens = std::min(round_up(ceil_div(tokens, blocks), height), tokens);
        items = ceil_div(tokens, block_tokens) * runs;
        cost = tokens * projection.inputs * projection.outputs;
    }

    // Calls `work(block, first token, item, items)` for each item. A thread prepares the blocks that it needs
    // itself, unless all need the same one, and that is large enough to be worth preparing together.
    template <class Work>
    void for_items(Threads threads, const Work& work) const {
        const bool is_shared = items == runs && tokens_ * projection_.inputs >= kSharedInputs;
        Block& common = per_thread<Block, Product>();
        if (is_shared) {
            common.reset(projection_.format, tokens_, projection_.inputs);
            threads.for_each(common.tiles, cost, [&](Size tile) {
                prepare(common, 0, tile * common.height, std::min((tile + 1) * common.height, tokens_));
            });
        }
        threads.share(items, cost, [&](Items own) {
            Block& block = is_shared ? common : per_thread<Block, Product>();
            for (Size item = 0, prepared = is_shared ? 0 : kNone; own.take(item);) {
                const Size first = item / runs * block_tokens;
                if (std::exchange(prepared, first) != first) {
                    block.reset(projection_.format, std::min(block_tokens, tokens_ - first),
                                projection_.inputs);
                    prepare(block, first, 0, block.tokens);
                }
                work(block, first, item, own);
            }
        });
    }

    // Calls `finish(token of the block, output, vector of outputs)` for a panel's outputs, with their bias.
    template <class Finish>
    void project(Block& block, Size index, const void* next, const Finish& finish) const {
        alignas(kLine) float sums[kMaxTiles * kTile][kPanel];
        const Projection& weight = projection_;
        for (Size at = index * kPanel; at < (index + 1) * kPanel; at += kSteps) {
            __builtin_prefetch(&weight.bias[at]);
            if (is_integer(weight.format)) __builtin_prefetch(&weight.scales[at]);
            if (weight.format == Format::int8) __builtin_prefetch(&weight.sums[at]);
        }
        multiply(block, {panel_at(weight, index), step_bytes(weight.format), next}, sums[0], kPanel);
        const Size tokens = block.tokens;
        const float* token_scales = block.scales.data();
        for (Size lane = 0, at = index * kPanel; lane < kPanel; lane += kLanes, at += kLanes) {
            const Floats bias = load(&weight.bias[at]);
            if (weight.format == Format::int4) {
                const Floats zero = load(&weight.scales[at]) * float(zero_point(weight.is_rectified));
                for (Size token = 0; token < tokens; ++token)
                    finish(token, at, fma(load(&sums[token][lane]) - zero, splat(token_scales[token]), bias));
                continue;
            }
            if (weight.format != Format::int8) {
                for (Size token = 0; token < tokens; ++token)
                    finish(token, at, load(&sums[token][lane]) + bias);
                continue;
            }
            const Bits zero = (Bits)load(&weight.sums[at]) * uint32_t(zero_point(weight.is_rectified));
            const Floats scales = load(&weight.scales[at]);
            for (Size token = 0; token < tokens; ++token) {
                const Floats exact =
                    __builtin_convertvector((Ints)((Bits)load(&sums[token][lane]) - zero), Floats);
                finish(token, at, fma(exact, scales * token_scales[token], bias));
            }
        }
    }

    Size runs, block_tokens, items, cost;

  private:
    // Fills the block's tokens from `start` to `stop`. Its first is the input's token `first`.
    void prepare(Block& block, Size first, Size start, Size stop) const {
        float* prepared = at_least(per_thread<Buffer<float>, Product>(), input_.stride);
        for (Size token = start; token < stop; ++token) {
            const float* row = input_.row(first + token);
            if (projection_.norm.kind != Norm::none) {
                normalise(projection_.norm, row, input_.width, prepared);
                row = prepared;
            }
            if (is_integer(block.format)) block.quantise(token, row, projection_.is_rectified);
            else block.write(token, row);
        }
    }

    const Projection& projection_;
    const Matrix& input_;
    Size tokens_;
};

// Each part ends by prefetching the panel with which the same part of the `next` projection begins.
inline void linear(const Linear& op, const Projection& next, const std::vector<Matrix>& values, Size tokens,
                   Matrix& out, Threads threads) {
    const Product product(op.projection, values[op.input], tokens, kPanel);
    product.for_items(threads, [&](Block& block, Size first, Size item, const Items& own) {
        const Size panel = item % product.runs, stride = out.stride;
        const void* ahead = item + 1 == own.own_end
                                ? panel_at(next, ceil_div(next.outputs, kPanel) * own.part / own.parts)
                                : panel_at(op.projection, (panel + 1) % product.runs);
        for (size_t at = 0; item + 1 == own.own_end && at < next.norm.weight.size(); at += kSteps)
            __builtin_prefetch(&next.norm.weight[at], 0, 2), __builtin_prefetch(&next.norm.bias[at], 0, 2);
        const float* gate = op.gate == kNone ? nullptr : values[op.gate].row(first);
        const float* residual = op.residual == kNone ? nullptr : values[op.residual].row(first);
        float* results = out.row(first);
        for (Size token = 0; token < block.tokens; ++token) {
            for (Size at = token * stride + panel * kPanel, end = at + kPanel; at < end; at += kSteps) {
                __builtin_prefetch(results + at, 1, 2);
                if (residual) __builtin_prefetch(residual + at, 0, 2);
            }
        }
        product.project(block, panel, ahead,
                        [=, activation = op.activation](Size token, Size at, Floats result) {
                            at += token * stride;
                            result = activate(result, activation);
                            if (gate) result *= load(gate + at);
                            if (residual) result += load(residual + at);
                            store(results + at, result);
                        });
    });
}
