#include "tests/stand_in/driver/timeline.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>

#include "tests/stand_in/driver/ledger.h"

namespace stand_in {
namespace {

// What serves one piece of work at a time.
class Resource {
 public:
  // Returns the end. It fills gaps, since a thread that is late asks for a time that has passed.
  Time reserve(Time from, Time duration) {
    std::lock_guard lock(mutex_);
    while (!busy_.empty() && busy_.begin()->second < from - kMemory) busy_.erase(busy_.begin());
    auto next = busy_.upper_bound(from);
    if (next != busy_.begin()) from = std::max(from, std::prev(next)->second);
    while (true) {
      const Time part = next == busy_.end() ? duration : std::min(duration, next->first - from);
      if (part > 0) busy_.emplace_hint(next, from, from + part);
      if (part == duration) return from + part;
      duration -= part;
      from = (next++)->second;
    }
  }

 private:
  static constexpr Time kMemory = 10'000'000'000;

  std::mutex mutex_;
  std::map<Time, Time> busy_;  // from each start to its end
};

struct Resources {
  Resource processors[kDevices], links[kDevices];
};

Time time_for(double bytes, int device, Option mb_per_s) {
  const long rate = option(device, mb_per_s);
  return rate > 0 ? static_cast<Time>(bytes * 1000 / rate) : 0;
}

}  // namespace

Time now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void sleep_until(Time time) { std::this_thread::sleep_for(std::chrono::nanoseconds(time - now())); }

bool is_timed(int device) { return option(device, Option::kTimed); }

Timing computing(int device, Time duration) {
  return [=](Time start) { return the<Resources>().processors[device].reserve(start, duration); };
}

Timing accessing_memory(int device, size_t bytes) {
  return computing(
      device, option(device, Option::kKernelNs) + time_for(bytes, device, Option::kMemoryMbPerS));
}

Timing copying_over_pcie(int device, size_t bytes) {
  const Time duration =
      option(device, Option::kKernelNs) + time_for(bytes, device, Option::kPcieMbPerS);
  return [=](Time start) { return start + duration; };
}

Timing using_link(int device, double bytes) {
  const Time latency = option(device, Option::kLinkLatencyNs);
  const Time duration = time_for(bytes, device, Option::kLinkMbPerS);
  return
      [=](Time start) { return the<Resources>().links[device].reserve(start + latency, duration); };
}

}  // namespace stand_in
