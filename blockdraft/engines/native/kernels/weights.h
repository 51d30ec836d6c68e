// Weights as a bundle holds them, and as the kernels multiply by them.
#pragma once

#include <array>
#include <limits>

#include "pool.h"

namespace blockdraft {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum class Format : uint8_t { fp32, bf16, fp16, int8, int4 };

constexpr bool is_integer(Format format) { return format >= Format::int8; }

// How much of each column's size moves from the weights to the input before they are rounded: none, half of
// it on a log scale, or all of it, with the column's mean.
enum class Columns : uint8_t { unchanged, balanced, equalised };

// A matrix of the bundle. Steps count items.
struct Table {
    template <class T>
    const T* row(Size index) const {
        return static_cast<const T*>(data) + index * row_step;
    }

    // Returns a row of floats or halves, which may have been copied to `scratch`. A mapped file is read
    // instead of touched, because a fault would make many neighbouring rows resident too.
    template <class T>
    const T* fetch(Size index, Buffer<T>& scratch) const {
        const Size bytes = columns * Size(sizeof(T)),
                   start = file_offset + index * row_step * Size(sizeof(T));
        const bool is_read = file >= 0 && pread(file, at_least(scratch, columns), bytes, start) == bytes;
        return is_read ? scratch.data() : row<T>(index);
    }

    const void* data = nullptr;
    Format format = Format::fp32;
    Size rows = 0, columns = 0, row_step = 0, column_step = 0;
    const float* scales = nullptr;  // of INT8's rows
    int file = -1;                  // that `data` maps, if it does
    Size file_offset = 0;
};

struct Norm {
    enum Kind : uint8_t { none, affine, rms, layer } kind = none;
    Buffer<float> weight, bias;
    float epsilon = 0;
};

// norm(x) @ weight + bias, where an integer weight quantises each token with a scale of its own.
struct Projection {
    Size inputs = 0, outputs = 0;
    Buffer<float> bias;
    Format format = Format::fp32;
    Norm norm = {};
    bool is_rectified = false;  // No input is negative, so INT8 has a bit more for it.
    // Each of these has a value for every output, or is empty.
    Buffer<float> scales = {};              // In INT8 this is its scale, and in INT4 the sum of its weights.
    Buffer<uint32_t> sums = {};             // This is the sum of its INT8 weights.
    Buffer<float> errors = {}, norms = {};  // See `measure_rounding`.
    Buffer<float> means = {};  // These have been taken out of each input's weights. See `Columns`.
    std::byte* panels = nullptr;
};

// An FP32 head's weight, packed in up to three ways, each when it is first needed. See `screen.h`.
class HeadPackings {
  public:
    enum Kind : uint8_t { coarse, fine, full };  // The first two are screens, in INT8 and in FP16.

    struct Packed {
        Projection projection;
        Arena arena;
        bool is_bounded = false;  // No weight or bias is so large that a screen's bound could overflow.
    };
    static constexpr float kMaxNorm = 1e15F;
    using Pack = void (*)(Projection&, const Table&, Columns, Arena&, Threads);

    // `unpacked` has the narrowest format that holds the weight exactly.
    HeadPackings(const Table& weight, const Projection& unpacked, Pack pack, Threads threads)
        : weight(weight), unpacked_(unpacked), pack_(pack), credit_(weight.rows) {
        packings_[coarse] = packed(coarse, threads);
    }

    // The lock is not held while packing, so that a fork does not inherit it.
    std::shared_ptr<const Packed> get(Kind kind, Threads threads) {
        std::unique_lock lock(mutex_);
        if (!std::exchange(is_used_, true) && kind != coarse) packings_[coarse].reset();
        if (packings_[kind]) return packings_[kind];
        lock.unlock();
        auto made = packed(kind, threads);
        lock.lock();
        return packings_[kind] = made;
    }

    // A screen earns credit for the time that it saves, and spends it on rows that are scored again.
    void earn(Size rows) { credit_ = std::min(credit_ + rows, weight.rows); }
    bool spend(Size rows) { return (credit_ -= rows) >= 0; }

    // From now on the full head does all the work, in the screens' memory.
    void stop_screening() {
        const std::scoped_lock lock(mutex_);
        screens = false;
        packings_[coarse].reset(), packings_[fine].reset();
    }

    const Table weight;
    std::atomic<bool> screens = true;

  private:
    std::shared_ptr<const Packed> packed(Kind kind, Threads threads) const {
        auto made = std::make_shared<Packed>(Packed{unpacked_, {}});
        if (kind != full) made->projection.format = kind == coarse ? Format::int8 : Format::fp16;
        pack_(made->projection, weight, kind == full ? Columns::unchanged : Columns::equalised, made->arena,
              threads);
        made->arena.trim();
        const auto is_moderate = [](float value) { return -kMaxNorm < value && value < kMaxNorm; };
        const Projection& own = made->projection;
        made->is_bounded = std::ranges::all_of(own.errors, is_moderate) &&
                           std::ranges::all_of(own.norms, is_moderate) &&
                           std::ranges::all_of(own.bias, is_moderate);
        return made;
    }

    const Projection unpacked_;
    const Pack pack_;
    std::atomic<Size> credit_;
    std::mutex mutex_;
    std::array<std::shared_ptr<const Packed>, 3> packings_;
    bool is_used_ = false;  // Most callers decode greedily, so the coarse screen is packed in advance.
};

}  // namespace blockdraft
