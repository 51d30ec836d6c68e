// The threads that share an operation. They spin between operations, and sleep when decoding pauses.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <span>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>

#include "memory.h"

namespace blockdraft {

class Workers {
  public:
    explicit Workers(Size count) {
        try {
            while (std::ssize(threads_) < count) threads_.emplace_back([this] { serve(); });
        } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer give the same result
        }
    }

    ~Workers() {
        is_closed_ = true;
        wake();
        for (auto& thread : threads_) thread.join();
    }

    // Calls `work` once for each part. Threads claim parts as they come, so none waits for one that sleeps.
    template <class Work>
    void run(Size parts, const Work& work) {
        if (parts <= 1 || is_busy_.exchange(true)) {  // a second caller works alone rather than wait
            for (Size part = 0; part < parts; ++part) work(part);
            return;
        }
        work_ = &work, parts_ = parts;
        call_ = [](const void* erased, Size part) { (*static_cast<const Work*>(erased))(part); };
        unfinished_ = parts;
        unclaimed_ = parts;
        if (sleepers_) wake();
        while (run_one()) continue;
        for (int spins = 0; unfinished_; ++spins) relax(spins);
        const auto error = std::exchange(error_, nullptr);
        is_busy_ = false;
        if (error) std::rethrow_exception(error);
    }

  private:
    using Clock = std::chrono::steady_clock;
    static constexpr auto kSpinTime = std::chrono::microseconds(1000);  // outlasts Python's part of a step

    static void relax(int spins) {
        if (spins > 200) return std::this_thread::yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");  // Most Arm cores do not pause at `yield`.
#endif
    }

    bool run_one() {
        Size left = unclaimed_;
        do {
            if (!left) return false;
        } while (!unclaimed_.compare_exchange_weak(left, left - 1));
        try {
            call_(work_, parts_ - left);
        } catch (...) {
            const std::scoped_lock lock(mutex_);
            error_ = std::current_exception();
        }
        --unfinished_;
        return true;
    }

    void serve() {
        while (!is_closed_) {
            while (run_one()) continue;
            const auto deadline = Clock::now() + kSpinTime;
            for (int spins = 0; !unclaimed_ && Clock::now() < deadline; ++spins) relax(spins);
            if (unclaimed_) continue;
            std::unique_lock lock(mutex_);
            ++sleepers_;
            has_work_.wait(lock, [this] { return unclaimed_ || is_closed_; });
            --sleepers_;
        }
    }

    void wake() {
        const std::scoped_lock lock(mutex_);
        has_work_.notify_all();
    }

    alignas(kLine) std::atomic<Size> unclaimed_ = 0;
    const void* work_ = nullptr;
    void (*call_)(const void*, Size) = nullptr;
    Size parts_ = 0;
    alignas(kLine) std::atomic<Size> unfinished_ = 0;
    alignas(kLine) std::atomic<int> sleepers_ = 0;
    std::atomic<bool> is_busy_ = false, is_closed_ = false;
    std::exception_ptr error_;
    std::mutex mutex_;
    std::condition_variable has_work_;
    std::vector<std::thread> threads_;
};

// A thread's items of a job: its own share in order, and then whatever the others have not begun.
class Items {
  public:
    struct alignas(kLine) Share {
        std::atomic<Size> next;
        Size end;
    };

    Items(std::span<Share> shares, Size part)
        : part(part), parts(std::ssize(shares)), own_end(shares[part].end), shares_(shares) {}

    // It claims a quarter of what is left of a share, since a claim waits for all earlier writes to end.
    bool take(Size& item) {
        while (next_ >= end_) {
            if (visited_ == parts) return false;
            Share& share = shares_[(part + visited_) % parts];
            const Size left = share.end - share.next, count = std::max<Size>(left / 4, 1);
            next_ = left > 0 ? share.next.fetch_add(count) : share.end;
            end_ = std::min(next_ + count, share.end);
            visited_ += next_ >= end_;
        }
        item = next_++;
        return true;
    }

    const Size part, parts, own_end;

  private:
    std::span<Share> shares_;
    Size visited_ = 0, next_ = 0, end_ = 0;
};

struct Threads {
    // Calls `work` with each part's `Items`. `cost` is roughly the multiplications of all the items.
    template <class Work>
    void share(Size items, Size cost, const Work& work) const {
        const Size parts = cost < kWorthSharing ? 1 : std::min(items, count);
        std::vector<Items::Share> shares(parts);
        for (Size part = 0; part < parts; ++part)
            shares[part].next = items * part / parts, shares[part].end = items * (part + 1) / parts;
        workers.run(parts, [&](Size part) { work(Items(shares, part)); });
    }

    template <class Work>
    void for_each(Size items, Size cost, const Work& work) const {
        share(items, cost, [&](Items own) {
            for (Size item = 0; own.take(item);) work(item);
        });
    }

    static constexpr Size kWorthSharing = 1 << 16;
    Workers& workers;
    Size count;
};

class Pool {
  public:
    explicit Pool(Size threads) : threads(threads) {}
    ~Pool() { forget_after_fork(); }

    // Call this with the GIL held.
    Workers& workers() {
        forget_after_fork();
        if (!workers_) workers_ = std::make_unique<Workers>(threads - 1);
        return *workers_;
    }

    const Size threads;

  private:
    // A child has none of the threads, and their locks may be held for ever.
    void forget_after_fork() {
        if (std::exchange(process_, getpid()) != getpid()) std::ignore = workers_.release();
    }

    pid_t process_ = getpid();
    std::unique_ptr<Workers> workers_;
};

}  // namespace blockdraft
