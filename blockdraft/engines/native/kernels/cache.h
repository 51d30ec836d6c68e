// The KV cache of a batch row.
#pragma once

#include <atomic>

#include "memory.h"

namespace blockdraft {

// One head's keys and values, laid out as the weights of attention's two products.
struct HeadCache {
    static constexpr Size kPanel = 32;  // slots

    // Its features lie kPanel apart.
    float* key(Size slot) const { return keys + slot / kPanel * kPanel * stride + slot % kPanel; }
    float* value(Size slot) const { return values + slot * stride; }

    void write(Size slot, const float* from_key, const float* from_value, Size key_step = 1) const {
        float* target = key(slot);
        for (Size feature = 0; feature < size; ++feature)
            target[feature * kPanel] = from_key[feature * key_step];
        std::copy_n(from_value, size, value(slot));
    }
    void move(Size from, Size to) const { write(to, key(from), value(from), kPanel); }

    Size size, stride, length;
    float* keys;    // [slots / kPanel, stride, kPanel]
    float* values;  // [slots, stride]
};

// All the heads of a layer, in one block. Whatever has never been written is zero.
class LayerCache {
  public:
    bool has_shape(Size heads, Size head_size) const { return heads == heads_ && head_size == size_; }
    bool has_room(Size heads, Size head_size, Size slots) const {
        return has_shape(heads, head_size) && slots <= capacity_;
    }

    // Keeps what it holds, unless its shape changes. It grows by half at least, so that copies are rare.
    void reserve(Size heads, Size head_size, Size slots) {
        if (has_room(heads, head_size, slots)) return;
        const Size kept = has_shape(heads, head_size) ? capacity_ : 0;
        LayerCache grown;
        grown.heads_ = heads, grown.size_ = head_size;
        grown.capacity_ = round_up(std::max(slots, kept * 3 / 2), HeadCache::kPanel);
        grown.data_.resize(2 * heads * grown.capacity_ * grown.stride());
        for (Size index = 0; kept && index < heads; ++index) {
            std::copy_n(head(index).keys, kept * stride(), grown.head(index).keys);
            std::copy_n(head(index).values, kept * stride(), grown.head(index).values);
        }
        *this = std::move(grown);
    }

    // Leaves it with so many slots of zeros, in the memory that it has if that is enough.
    void reset(Size heads, Size head_size, Size slots) {
        heads_ = heads, size_ = head_size, length = slots, capacity_ = round_up(slots, HeadCache::kPanel);
        data_.assign(2 * heads * capacity_ * stride(), 0.F);
    }

    Size heads() const { return heads_; }
    HeadCache head(Size index) {
        float* keys = data_.data() + 2 * index * capacity_ * stride();
        return {size_, stride(), length, keys, keys + capacity_ * stride()};
    }

    Size length = 0;  // So many slots are in use.

  private:
    Size stride() const { return round_up(size_, HeadCache::kPanel); }

    Size heads_ = 0, size_ = 0, capacity_ = 0;
    Buffer<float> data_;
};

// A source and its caches. Each row has memory of its own, so rows join and leave without a copy.
struct Row {
    std::vector<Size> source_ids;
    std::vector<LayerCache> cross, own;
    Size length = 0;  // slots of `own` that hold a token
    std::atomic<bool> is_running = false;
};

}  // namespace blockdraft
