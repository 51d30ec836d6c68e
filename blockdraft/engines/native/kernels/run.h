// Running a program's operations in order.

inline void lookup(const Lookup& op, const Token& token, const float* input, float* out) {
    const Table& table = op.table;
    const bool is_skipped = token.id == op.skipped_token;
    if (input && (is_skipped || !op.replaces)) std::copy_n(input, table.columns, out);
    else std::fill_n(out, table.columns, 0.F);
    if (is_skipped) return;
    const Size index = op.by_position ? std::min(token.position, table.rows - 1) : token.id;
    thread_local Buffer<float> scratch;
    float* row = at_least(scratch, table.columns);
    read_row(table, index, row);
    for (Size at = 0; at < table.columns; ++at) out[at] += row[at] * op.scale;
}

class Run {
  public:
    Run(const std::vector<Step>& steps, const Batch& batch, Threads threads)
        : steps_(steps),
          batch_(batch),
          threads_(threads),
          tokens_(std::ssize(batch.tokens)),
          values_(steps.size()) {}

    void all() {
        std::vector<Size> live;
        for (; index_ < std::ssize(steps_); ++index_) {
            // A value that is not needed again hands its memory on. Its padding is still zero.
            const Size width = steps_[index_].width;
            const auto spent = std::ranges::find_if(live, [&](Size value) {
                return steps_[value].last_use < index_ && steps_[value].width == width;
            });
            if (spent == live.end()) {
                out() = Matrix(tokens_, width);
                live.push_back(index_);
            } else {
                out() = std::move(values_[std::exchange(*spent, index_)]);
            }
            std::visit(*this, steps_[index_].operation);
        }
    }

    void operator()(const Lookup& op) {
        for_tokens([&](Size at) {
            lookup(op, batch_.tokens[at], op.input == kNone ? nullptr : values_[op.input].row(at),
                   out().row(at));
        });
    }
    void operator()(const Unfold& op) {
        const Matrix& input = values_[op.input];
        for_tokens([&](Size at) {
            const Size position = batch_.tokens[at].position, width = input.width;
            float* row = out().row(at);
            std::fill_n(row, out().width, 0.F);
            if (at && position) std::copy_n(input.row(at - 1) + width - op.before, op.before, row);
            std::copy_n(input.row(at), width, row + op.before);
            if (at + 1 < tokens_ && batch_.tokens[at + 1].position)
                std::copy_n(input.row(at + 1), op.after, row + op.before + width);
        });
    }
    void operator()(const Normalise& op) {
        for_tokens(
            [&](Size at) { normalise(op.norm, values_[op.input].row(at), out().width, out().row(at)); });
    }
    void operator()(const Input&) {
        for_tokens(
            [&](Size at) { std::copy_n(batch_.input + at * out().width, out().width, out().row(at)); });
    }
    void operator()(const Output& op) {
        const Matrix& states = values_[op.input];
        for_tokens(
            [&](Size at) { std::copy_n(states.row(at), states.width, batch_.output + at * states.width); });
    }
    void operator()(const Linear& op) { linear(op, next_projection(op), values_, tokens_, out(), threads_); }
    void operator()(const Attention& op) {
        attention(op, batch_, values_[op.input], out(), threads_);
        align(op, batch_, values_[op.input], threads_);
    }
    void operator()(const Store& op) {
        store_cross(op, batch_, values_[op.keys], values_[op.values], threads_);
    }
    void operator()(const Head& op) {
        head(op, batch_, values_[op.input], threads_);
        offer_timestamps(op, batch_, values_[op.input], threads_);
    }

  private:
    Matrix& out() { return values_[index_]; }

    template <class Work>
    void for_tokens(const Work& work) {
        threads_.for_each(tokens_, tokens_ * out().width, work);
    }

    const Projection& next_projection(const Linear& current) const {
        for (const Step& step : std::span(steps_).subspan(index_ + 1)) {
            if (const auto* op = std::get_if<Linear>(&step.operation)) return op->projection;
            if (const auto* op = std::get_if<Head>(&step.operation); op && !op->packings)
                return op->projection;
        }
        return current.projection;
    }

    const std::vector<Step>& steps_;
    const Batch& batch_;
    Threads threads_;
    Size tokens_, index_ = 0;
    std::vector<Matrix> values_;
};

inline void run(const std::vector<Step>& steps, const Batch& batch, Threads threads) {
    Run(steps, batch, threads).all();
}
