#include "support/bell.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

namespace perseus {
namespace {

// After this long a spinner yields, in case the thread it waits for wants the same core.
constexpr Duration kSpinWithoutYield = std::chrono::microseconds(20);

bool spin_until_changed(const std::atomic<uint32_t>& word, uint32_t seen, Duration limit) {
  const auto start = Clock::now();
  for (Duration spun{}; spun < limit; spun = Clock::now() - start) {
    for (int i = 0; i < 16; ++i) {
      if (word.load() != seen) return true;
      relax();
    }
    if (spun > kSpinWithoutYield) sched_yield();
  }
  return false;
}

}  // namespace

void Bell::ring(int sleepers_to_wake) {
  rings_.fetch_add(1);
  if (sleepers_.load() > 0) {
    syscall(SYS_futex, &rings_, FUTEX_WAKE, sleepers_to_wake, nullptr, nullptr, 0);
  }
}

bool Bell::wait(uint32_t seen, Duration spin, Duration timeout) {
  if (spin_until_changed(rings_, seen, spin)) return true;
  const auto nanoseconds = std::chrono::nanoseconds(timeout).count();
  const timespec limit{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  sleepers_.fetch_add(1);
  syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &limit, nullptr, 0);
  sleepers_.fetch_sub(1);
  return peek() != seen;
}

}  // namespace perseus
