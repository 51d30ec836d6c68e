// Drives the thread pool for ThreadSanitizer. The argument names the scenario.
//
// Work reads and writes plain memory, and the driver's own atomics are relaxed. So only the pool orders
// these accesses, and any order that it fails to give is reported as a race.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>

#include "pool.h"

namespace {

using blockdraft::Size;
using blockdraft::Threads;
using blockdraft::Workers;

constexpr Size kThreads = 3;
constexpr auto kUntilAsleep = std::chrono::milliseconds(10);

void require(bool condition, const char* fault) {
    if (condition) return;
    std::fprintf(stderr, "%s\n", fault);
    std::_Exit(1);
}

// Holds each thread until `count` have arrived. Parts that meet here must be on different threads.
class Meeting {
  public:
    explicit Meeting(Size count) : missing_(count) {}

    void attend() {
        missing_.fetch_sub(1, std::memory_order_relaxed);
        while (missing_.load(std::memory_order_relaxed) > 0) std::this_thread::yield();
    }

  private:
    std::atomic<Size> missing_;
};

// Returns only if every worker takes a part.
void run_on_every_thread(Workers& workers) {
    Meeting meeting(kThreads);
    std::vector<Size> calls(kThreads);
    workers.run(kThreads, [&](Size part) {
        meeting.attend();
        ++calls[part];
    });
    require(std::ranges::count(calls, 1) == kThreads, "A part did not run exactly once.");
}

void share_items(Workers& workers, Size items) {
    std::vector<Size> calls(items);
    Threads{workers, kThreads}.for_each(items, Threads::kWorthSharing, [&](Size item) {
        ++calls[item];
        std::this_thread::yield();  // so that threads interleave even on one core
    });
    require(std::ranges::count(calls, 1) == items, "An item did not run exactly once.");
}

void two_callers() {
    Workers workers(kThreads - 1);
    // The second caller comes and goes while every thread of the pool is inside the first one's work.
    Meeting all_inside(kThreads + 1), second_done(kThreads + 1);
    std::thread second([&] {
        all_inside.attend();
        share_items(workers, 20);
        second_done.attend();
    });
    workers.run(kThreads, [&](Size) {
        all_inside.attend();
        second_done.attend();
    });
    second.join();

    // Then the two contend for the pool, which passes from one to the other.
    Meeting start(2);
    const auto contend = [&] {
        start.attend();
        for (Size round = 0; round < 200; ++round) share_items(workers, 1 + round % 9);
    };
    second = std::thread(contend);
    contend();
    second.join();
}

void exceptions() {
    Workers workers(kThreads - 1);
    for (Size round = 0; round < 30; ++round) {
        const Size throwers = 1 + round % kThreads;
        Meeting meeting(kThreads);
        std::vector<Size> calls(kThreads);
        std::string caught;
        try {
            workers.run(kThreads, [&](Size part) {
                meeting.attend();
                ++calls[part];
                if (part >= kThreads - throwers) throw std::runtime_error(std::to_string(round));
            });
        } catch (const std::runtime_error& error) {
            caught = error.what();
        }
        require(caught == std::to_string(round), "The caller did not get this job's exception.");
        require(std::ranges::count(calls, 1) == kThreads, "The caller went on before every part had ended.");
        run_on_every_thread(workers);  // the pool is free again, and the exception is gone
    }
}

void sleeping() {
    for (int round = 0; round < 4; ++round) {
        Workers workers(kThreads - 1);
        // These pauses end before, while and after the workers fall asleep.
        for (int microseconds = 0; microseconds <= 2000; microseconds += 200) {
            std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
            run_on_every_thread(workers);
        }
        std::this_thread::sleep_for(kUntilAsleep);
        run_on_every_thread(workers);
        if (round % 2) std::this_thread::sleep_for(kUntilAsleep);  // it closes both asleep and spinning
    }
}

// This work is at fault. It shows that the sanitizer is watching.
void racing_work() {
    Workers workers(kThreads - 1);
    Size shared = 0;
    for (int round = 0; round < 20; ++round) {
        Meeting before(kThreads), after(kThreads);
        workers.run(kThreads, [&](Size part) {
            before.attend();
            shared = part;
            after.attend();
        });
    }
}

}  // namespace

int main(int, char** arguments) {
    std::puts("started");
    std::fflush(stdout);
    const std::map<std::string, void (*)()> scenarios = {
        {"two_callers", two_callers},
        {"exceptions", exceptions},
        {"sleeping", sleeping},
        {"racing_work", racing_work},
    };
    scenarios.at(arguments[1])();
}
