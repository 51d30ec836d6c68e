// Aligned buffers, activations, and the KV cache of a batch row.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

namespace blockdraft {

using Size = std::ptrdiff_t;

constexpr Size kLine = 64;     // bytes of a cache line, and of the widest vector
constexpr Size kPadding = 64;  // widths are padded with zeros to a multiple of this, so no loop has a tail

constexpr Size ceil_div(Size count, Size unit) { return (count + unit - 1) / unit; }
constexpr Size round_up(Size count, Size unit) { return ceil_div(count, unit) * unit; }

template <class T>
struct Aligned {
    using value_type = T;
    Aligned() = default;
    template <class U>
    explicit Aligned(const Aligned<U>&) {}
    T* allocate(size_t count) {
        return static_cast<T*>(operator new(count * sizeof(T), std::align_val_t(kLine)));
    }
    void deallocate(T* data, size_t) { operator delete(data, std::align_val_t(kLine)); }
    bool operator==(const Aligned&) const = default;
};

template <class T>
using Buffer = std::vector<T, Aligned<T>>;

// For scratch buffers, which only grow.
template <class T>
T* at_least(Buffer<T>& buffer, Size count) {
    if (std::ssize(buffer) < count) buffer.resize(count);
    return buffer.data();
}

// Zeroed memory for packed weights. A pass reads all of them, so they lie in huge pages.
class Arena {
  public:
    std::byte* take(Size bytes) {
#ifdef __SANITIZE_ADDRESS__  // The sanitizer sees an overrun only on the heap.
        const auto block = std::make_shared<Buffer<std::byte>>(bytes);
        regions_.push_back(block);
        return block->data();
#endif
        if (bytes > end_ - next_) {
            const Size size = std::max(bytes, kRegion);
            void* region = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            if (region == MAP_FAILED) throw std::bad_alloc();
            regions_.emplace_back(region, [size](void* start) { munmap(start, size); });
#ifdef MADV_HUGEPAGE
            madvise(region, size, MADV_HUGEPAGE);
#endif
            next_ = static_cast<std::byte*>(region);
            end_ = next_ + size;
        }
        next_ += bytes;
        return next_ - bytes;
    }

  private:
    static constexpr Size kRegion = Size{128} << 20;
    std::vector<std::shared_ptr<void>> regions_;
    std::byte *next_ = nullptr, *end_ = nullptr;
};

// Activations, [tokens, width]. Rows of a batch lie back to back, with no padding tokens.
// A spare line in each row keeps rows out of one another's cache sets.
struct Matrix {
    Matrix() = default;
    Matrix(Size tokens, Size width)
        : width(width), stride(round_up(width, kPadding) + kLine / 4), data(tokens * stride) {}
    float* row(Size token) { return data.data() + token * stride; }
    const float* row(Size token) const { return data.data() + token * stride; }

    Size width = 0, stride = 0;
    Buffer<float> data;
};

// One head's keys and values, laid out as the weights of attention's two products.
struct HeadCache {
    static constexpr Size kPanel = 32;  // slots

    void resize(Size slots, Size head_size) {
        size = head_size, stride = round_up(head_size, kPanel), length = slots;
        at_least(keys, round_up(slots, kPanel) * stride);
        at_least(values, round_up(slots, kLine / 4) * stride);
    }
    // Its features lie kPanel apart.
    Size key_offset(Size slot) const { return slot / kPanel * kPanel * stride + slot % kPanel; }

    void write(Size slot, const float* key, const float* value, Size key_step = 1) {
        float* target = keys.data() + key_offset(slot);
        for (Size feature = 0; feature < size; ++feature) target[feature * kPanel] = key[feature * key_step];
        std::copy_n(value, size, values.data() + slot * stride);
    }
    void move(Size from, Size to) { write(to, &keys[key_offset(from)], &values[from * stride], kPanel); }

    Size size = 0, stride = 0, length = 0;
    Buffer<float> keys;    // [slots / kPanel, stride, kPanel]
    Buffer<float> values;  // [slots, stride]
};

using LayerCache = std::vector<HeadCache>;

// A source and its caches. Each row has memory of its own, so rows join and leave without a copy.
struct Row {
    std::vector<Size> source_ids;
    std::vector<LayerCache> cross, own;
    Size length = 0;  // slots of `own` that hold a token
    std::atomic<bool> is_running = false;
};

}  // namespace blockdraft
