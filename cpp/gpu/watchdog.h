#pragma once

#include "gpu/launcher.h"

namespace perseus {

// Watches the Launcher from a thread of its own, since a call into NCCL can block.
//
// A collective that waits for a rank whose GPU is busy is not overdue, and only that rank can tell.
// So a rank that has waited for the timeout reports a stall, and all ranks compare their verdicts.
class Watchdog {
 public:
  enum State : uint64_t { kActive, kIdle, kStalled };
  struct Verdict {
    State state = kIdle;
    uint64_t position = 0;  // of the work that it waits for
  };

  Watchdog(Launcher& launcher, Duration timeout, Duration abort_limit, const Health& health,
           const GpuHooks& hooks);
  ~Watchdog();

  Verdict verdict();
  void wake() { bell_.ring(); }

 private:
  void watch();
  void see_failure_through();

  Launcher& launcher_;
  const Duration tick_;
  const int64_t ticks_in_timeout_;
  const Duration abort_limit_;
  const Health& health_;
  const GpuHooks& hooks_;
  std::mutex mutex_;
  uint64_t progress_ = 0;  // the launcher's, at the last tick
  int64_t quiet_ticks_ = 0;
  std::atomic<bool> stopping_{false};
  Bell bell_;
  std::thread thread_;
};

}  // namespace perseus
