#pragma once

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace perseus {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;

inline double to_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

inline Duration from_seconds(double seconds) {
  if (seconds >= to_seconds(Duration::max())) return Duration::max();
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

constexpr size_t kCacheLine = 64;

// How often a sleeper wakes to look for a failure or a signal.
constexpr Duration kWatchInterval = std::chrono::milliseconds(50);

// For each turn of a spinning loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// An event counter that works across processes; zeroed memory is a valid Bell.
// To wait without losing a ring: peek(), test the condition, then wait() on what was peeked.
class Bell {
 public:
  uint32_t peek() const { return rings_.load(); }

  void ring(int sleepers_to_wake = INT_MAX);

  // Spins for `spin`, then sleeps for up to `timeout`. Returns whether the bell has rung.
  bool wait(uint32_t seen, Duration spin, Duration timeout);

 private:
  std::atomic<uint32_t> rings_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace perseus
