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
      timeout_(timeout),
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

// Time is counted in ticks, so that a job that is suspended and resumed as a whole carries on.
void Watchdog::watch() {
  const Duration tick = std::min(kLongestTick, timeout_ / kFewestTicksInTimeout);
  const int64_t limit = timeout_ / tick;
  int64_t quiet = 0;
  for (uint64_t progress = 0;;) {
    const uint32_t seen = bell_.peek();
    if (stopping_.load() || health_.failed()) return;
    if (bell_.wait(seen, Duration::zero(), tick)) continue;
    const Launcher::Status now = launcher_.status();
    const bool is_active = std::exchange(progress, now.progress) != now.progress;
    quiet = is_active || now.awaits_caller ? 0 : quiet + 1;
    {
      std::lock_guard lock(mutex_);
      const bool is_overdue = quiet + kTicksOfSlack >= limit;
      verdict_ = {!now.has_work ? kIdle : is_overdue ? kStalled : kActive, now.position};
    }
    if (now.has_work && quiet > 0 && quiet % limit == 0) hooks_.report_stall();
  }
}

void Watchdog::see_failure_through() {
  const LastResort last_resort(
      abort_limit_, "ending the process, since the GPU does not stop after: " + health_.cause());
  if (launcher_.wind_up(kTimeToLeaveNccl)) return;
  launcher_.abort_communicators();
  launcher_.wind_up(2 * abort_limit_);
}

}  // namespace perseus
