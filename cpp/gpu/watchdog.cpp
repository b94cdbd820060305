#include "gpu/watchdog.h"

#include "support/last_resort.h"

namespace perseus {
namespace {

constexpr Duration kLongestTick = std::chrono::milliseconds(500);
constexpr int kFewestTicksInTimeout = 10;
// Ranks tick at different moments.
constexpr int kTicksOfSlack = 2;
// To abort under a call that is about to return would free what that call is using.
constexpr Duration kTimeToLeaveNccl = std::chrono::seconds(2);

}  // namespace

Watchdog::Watchdog(Launcher& launcher, Duration timeout, Duration abort_limit, const Health& health,
                   const GpuHooks& hooks)
    : launcher_(launcher),
      tick_(std::min(kLongestTick, timeout / kFewestTicksInTimeout)),
      ticks_in_timeout_(timeout / tick_),
      abort_limit_(abort_limit),
      health_(health),
      hooks_(hooks),
      thread_(start_thread("perseus-watch", [this] {
        try {
          watch();
        } catch (const std::exception& error) {
          hooks_.fail(error);
        }
        if (health_.failed()) see_failure_through();
      })) {}

Watchdog::~Watchdog() {
  stopping_.store(true);
  wake();
  thread_.join();
}

// Work that has only just come or ended is what another rank may have been waiting for.
Watchdog::Verdict Watchdog::verdict() {
  const Launcher::Status now = launcher_.status();
  std::lock_guard lock(mutex_);
  const int64_t enough = now.has_work ? ticks_in_timeout_ - kTicksOfSlack : kTicksOfSlack;
  if (now.progress != progress_ || quiet_ticks_ < enough) return {kActive};
  return {now.has_work ? kStalled : kIdle, now.position};
}

// Time is counted in ticks, so that a job that is suspended and resumed as a whole carries on.
void Watchdog::watch() {
  for (;;) {
    const uint32_t seen = bell_.peek();
    if (stopping_.load() || health_.failed()) return;
    if (bell_.wait(seen, Duration::zero(), tick_)) continue;
    const Launcher::Status now = launcher_.status();
    std::unique_lock lock(mutex_);
    const bool is_active = std::exchange(progress_, now.progress) != now.progress;
    const int64_t quiet = quiet_ticks_ = is_active || now.awaits_caller ? 0 : quiet_ticks_ + 1;
    lock.unlock();
    if (now.has_work && quiet > 0 && quiet % ticks_in_timeout_ == 0) hooks_.report_stall();
  }
}

void Watchdog::see_failure_through() {
  const LastResort last_resort(
      abort_limit_,
      "ending the process, since the GPU does not stop after: " + health_.cause().text);
  if (launcher_.wind_up(kTimeToLeaveNccl)) return;
  launcher_.abort_communicators();
  launcher_.wind_up(2 * abort_limit_);
}

}  // namespace perseus
