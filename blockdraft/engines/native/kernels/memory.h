// Aligned buffers, and the memory of weights and activations.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

namespace blockdraft {

using Size = std::ptrdiff_t;

constexpr Size kLine = 64;     // bytes of a cache line, and of the widest vector
constexpr Size kPadding = 64;  // widths are padded with zeros to a multiple of this, so no loop has a tail

constexpr Size ceil_div(Size count, Size unit) { return (count + unit - 1) / unit; }
constexpr Size round_up(Size count, Size unit) { return ceil_div(count, unit) * unit; }

#ifdef __SANITIZE_ADDRESS__
constexpr bool kIsSanitised = true;  // The sanitizer sees an overrun only in a block of its own on the heap.
#else
constexpr bool kIsSanitised = false;
#endif

// Maps zeroed memory that starts on a huge page.
inline void* map_pages(size_t bytes) {
    constexpr size_t kHugePage = 2 << 20;
    void* mapped =
        mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    const size_t before = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
    char* start = static_cast<char*>(mapped) + before;
    if (before) munmap(mapped, before);
    munmap(start + bytes, kHugePage - before);
#ifdef MADV_HUGEPAGE
    madvise(start, bytes, MADV_HUGEPAGE);
#endif
    return start;
}

// Each request takes and frees megabytes of caches and activations. `malloc` would return those to the
// system, and then fault them in again page by page, so freed blocks are kept for reuse. That does not raise
// the peak of memory: a large block is a mapping, which is resized to fit, and small ones are freed if none
// fits.
class Recycler {
  public:
    static void* take(size_t bytes) {
        if (bytes < kSmallest || kIsSanitised) return operator new(bytes, std::align_val_t(kLine));
        bytes = size_class(bytes);
        const Spare spare = of(bytes).remove(bytes);
        if (spare.bytes == bytes) return spare.block;
        if (bytes <= kLargest) return operator new(bytes, std::align_val_t(kLine));
#ifdef MREMAP_MAYMOVE
        void* resized = spare.block ? mremap(spare.block, spare.bytes, bytes, MREMAP_MAYMOVE) : MAP_FAILED;
        if (resized != MAP_FAILED) return resized;
#endif
        if (spare.block) release(spare);
        return map_pages(bytes);
    }

    static void give_back(void* block, size_t bytes) {
        if (bytes < kSmallest || kIsSanitised) operator delete(block, std::align_val_t(kLine));
        else of(size_class(bytes)).add({block, size_class(bytes)});
    }

  private:
    static constexpr size_t kSmallest = 64 << 10, kLargest = 2 << 20;

    struct Spare {
        void* block = nullptr;
        size_t bytes = 0;
    };

    explicit Recycler(size_t limit) : limit_(limit) { spare_.reserve(limit / kSmallest + 1); }

    // There are four classes for each power of two. A mapping is only rounded to whole pages.
    static size_t size_class(size_t bytes) {
        const size_t unit = bytes > kLargest ? kSmallest : std::bit_floor(bytes) / 4;
        return (bytes + unit - 1) / unit * unit;
    }

    // Neither is ever destroyed, since threads free their buffers as the process ends.
    static Recycler& of(size_t bytes) {
        static auto *small = new Recycler(24 << 20), *large = new Recycler(192 << 20);
        return bytes > kLargest ? *large : *small;
    }

    static void release(Spare spare) {
        if (spare.bytes > kLargest) munmap(spare.block, spare.bytes);
        else operator delete(spare.block, std::align_val_t(kLine));
    }

    // No one waits for the lock, because a fork may have left it held.
    Spare remove(size_t bytes) {
        const std::unique_lock lock(mutex_, std::try_to_lock);
        if (!lock || spare_.empty()) return {};
        const auto nearest = std::ranges::min_element(spare_, {}, [bytes](Spare spare) {
            return std::max(spare.bytes, bytes) - std::min(spare.bytes, bytes);
        });
        const Spare found = *nearest;
        if (bytes <= kLargest && found.bytes != bytes)
            return keep_at_most(kept_ - std::min(kept_, bytes)), Spare{};
        spare_.erase(nearest), kept_ -= found.bytes;
        return found;
    }

    void add(Spare spare) {
        const std::unique_lock lock(mutex_, std::try_to_lock);
        if (!lock) return release(spare);
        spare_.insert(spare_.begin(), spare);
        kept_ += spare.bytes;
        keep_at_most(limit_);
    }

    void keep_at_most(size_t bytes) {
        for (; kept_ > bytes; spare_.pop_back()) kept_ -= spare_.back().bytes, release(spare_.back());
    }

    const size_t limit_;
    std::mutex mutex_;
    std::vector<Spare> spare_;  // The newest is first.
    size_t kept_ = 0;
};

template <class T>
struct Aligned {
    using value_type = T;
    Aligned() = default;
    template <class U>
    explicit Aligned(const Aligned<U>&) {}
    T* allocate(size_t count) { return static_cast<T*>(Recycler::take(count * sizeof(T))); }
    void deallocate(T* data, size_t count) { Recycler::give_back(data, count * sizeof(T)); }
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

// Returns this thread's scratch for a purpose. Inlined, it would look the thread up again inside loops.
template <class T, class Purpose = T>
[[gnu::noinline]] T& per_thread() {
    thread_local T scratch;
    return scratch;
}

// Zeroed memory for packed weights. A pass reads all of them, so they lie in huge pages.
class Arena {
  public:
    std::byte* take(Size bytes) {
        if (kIsSanitised) {
            const auto block = std::make_shared<Buffer<std::byte>>(bytes);
            regions_.push_back(block);
            return block->data();
        }
        if (bytes > end_ - next_) {
            trim();
            const Size size = round_up(bytes, kRegion);
            void* region = map_pages(size);
            regions_.emplace_back(region, [size](void* start) { munmap(start, size); });
            next_ = static_cast<std::byte*>(region);
            end_ = next_ + size;
        }
        next_ += bytes;
        return next_ - bytes;
    }

    // Gives back the unused part of the last huge page.
    void trim() {
        const Size unused = (end_ - next_) / kPage * kPage;
        if (unused) madvise(end_ - unused, unused, MADV_DONTNEED);
    }

  private:
    static constexpr Size kPage = 64 << 10;  // This is a multiple of any system's small page.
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

}  // namespace blockdraft
