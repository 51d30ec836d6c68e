// The KV cache of a batch row.
#pragma once

#include <atomic>
#include <limits>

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

// One head of a source in INT8, which `int8_attention.h` describes. Each chunk has its keys, then its values.
struct Int8Head {
    static constexpr Size kChunk = 128;  // slots

    void reset(Size head_size, Size slots) {
        size = head_size, width = round_up(size, kPadding), length = slots;
        const Size chunks = ceil_div(length, kChunk);
        levels.assign((chunks + 1) * chunk_bytes(), 0);  // The spare chunk is only prefetched.
        key_offsets.assign(chunks * kChunk, std::numeric_limits<float>::infinity());
        value_offsets.resize(chunks * width);
        key_scales.resize(width), value_scales.resize(width), value_means.resize(width);
    }
    Size chunk_bytes() const { return 2 * kChunk * width; }
    int8_t* keys(Size slot) { return &levels[slot / kChunk * chunk_bytes() + slot % kChunk * width]; }
    int8_t* values(Size first_slot) { return keys(first_slot) + kChunk * width; }

    Size size = 0, width = 0, length = 0;
    Buffer<int8_t> levels;
    // An input's zero point adds these to the sums: one for each slot, and one for each chunk and feature.
    Buffer<float> key_offsets, value_offsets;
    Buffer<float> key_scales, value_scales, value_means;
};

// A source and its caches. Each row has memory of its own, so rows join and leave without a copy.
struct Row {
    std::vector<Size> source_ids;
    std::vector<LayerCache> cross, own;
    Size length = 0;  // slots of `own` that hold a token
    std::atomic<bool> is_running = false;
    std::vector<std::vector<Int8Head>> int8_cross = {};  // A layer may be here, in `cross` or in both.

    std::vector<Int8Head>& int8_layer(Size layer) {
        if (std::ssize(int8_cross) <= layer) int8_cross.resize(layer + 1);
        return int8_cross[layer];
    }
};

}  // namespace blockdraft
