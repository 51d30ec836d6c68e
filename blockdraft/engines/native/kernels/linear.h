// A projection, with its norm and quantisation before it, and its activation and residual after it.

constexpr Size kBlockBytes = 320 << 10;  // of a block's inputs, which stay in the L2 cache beside two panels
constexpr Size kMaxTiles = 16;           // of a block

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

    // Calls `work(block, first token, item)` for each item. A thread prepares the blocks that it needs
    // itself.
    template <class Work>
    void for_items(Items& own, const Work& work) const {
        thread_local Block scratch;
        Block& block = scratch;
        for (Size item = 0, prepared = kNone; own.take(item);) {
            const Size token = item / runs * block_tokens;
            if (std::exchange(prepared, token) != token) prepare(block, token);
            work(block, token, item);
        }
    }

    // Calls `finish(token of the block, output, vector of outputs)` for a panel's outputs, with their bias.
    template <class Finish>
    void project(Block& block, Size index, const void* next, const Finish& finish) const {
        alignas(kLine) float sums[kMaxTiles * kTile][kPanel];
        const Projection& weight = projection_;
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
    void prepare(Block& block, Size first) const {
        thread_local Buffer<float> scratch;
        float* prepared = at_least(scratch, input_.stride);
        block.reset(projection_.format, std::min(block_tokens, tokens_ - first), projection_.inputs);
        for (Size token = 0; token < block.tokens; ++token) {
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
    threads.share(product.items, product.cost, [&](Items own) {
        product.for_items(own, [&](Block& block, Size first, Size item) {
            const Size panel = item % product.runs, stride = out.stride;
            const void* ahead = item + 1 == own.own_end
                                    ? panel_at(next, ceil_div(next.outputs, kPanel) * own.part / own.parts)
                                    : panel_at(op.projection, (panel + 1) % product.runs);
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
    });
}
