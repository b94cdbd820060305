#pragma once

#include <algorithm>

#include "support/bell.h"

namespace perseus {

// Counts only the time in which this process could run, so a job that is suspended and resumed has
// not waited meanwhile. The system has no such clock, and tells a process of a stop too late, or
// for a frozen cgroup not at all. So the owner reads it at least every kWatchInterval, and of a far
// longer gap only the beginning counts. perseus/clock.py does the same for Python.
class Stopwatch {
 public:
  Duration read(Clock::time_point now = Clock::now()) {
    elapsed_ += std::min(now - last_read_, kLongestGap);
    last_read_ = now;
    return elapsed_;
  }

 private:
  static constexpr Duration kLongestGap = 5 * kWatchInterval;

  Clock::time_point last_read_ = Clock::now();
  Duration elapsed_{};
};

}  // namespace perseus
