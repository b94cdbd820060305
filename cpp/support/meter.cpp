#include "support/meter.h"

#include <algorithm>
#include <utility>

namespace perseus {

Meter::Wait::Wait(std::function<Subject()> describe, bool is_passive)
    : describe_(std::move(describe)), is_passive_(is_passive) {
  std::lock_guard lock(meter_.mutex_);
  since_ = meter_.advance();
  meter_.waits_.push_back(this);
  meter_.blocked_threads_ += !is_passive_;
}

Meter::Wait::~Wait() {
  std::lock_guard lock(meter_.mutex_);
  meter_.advance();
  meter_.waits_.erase(std::find(meter_.waits_.begin(), meter_.waits_.end(), this));
  meter_.blocked_threads_ -= !is_passive_;
}

// Before each change of state, and each reading.
Clock::time_point Meter::advance() {
  const auto now = Clock::now();
  const Duration passed = now - std::exchange(advanced_at_, now);
  if (transfers_ > 0) times_.communicating += passed;
  if (blocked_threads_ > 0) (transfers_ > 0 ? times_.exposed : times_.waited) += passed;
  return now;
}

void Meter::count_transfers(int change) {
  std::lock_guard lock(mutex_);
  advance();
  transfers_ += change;
}

uint64_t Meter::note_step() {
  std::lock_guard lock(mutex_);
  const auto now = advance();
  laps_[++steps_ % laps_.size()] = {now, times_};
  return steps_;
}

Meter::Times Meter::times() {
  std::lock_guard lock(mutex_);
  advance();
  return times_;
}

// The first step has no known beginning.
Meter::Pace Meter::pace() {
  std::lock_guard lock(mutex_);
  const auto now = advance();
  const uint64_t count = steps_ == 0 ? 0 : std::min<uint64_t>(steps_, laps_.size()) - 1;
  const Lap& first = laps_[(steps_ - count) % laps_.size()];
  const Lap& last = laps_[steps_ % laps_.size()];
  Pace pace{steps_,
            std::nullopt,
            now - last.at,
            now - first.at,
            {times_.waited - first.times.waited, times_.exposed - first.times.exposed,
             times_.communicating - first.times.communicating}};
  if (count > 0) pace.step_time = (last.at - first.at) / count;
  return pace;
}

std::optional<Meter::Waiting> Meter::waiting() {
  std::lock_guard lock(mutex_);
  const auto found = std::min_element(waits_.begin(), waits_.end(), [](auto* one, auto* other) {
    return one->is_passive_ < other->is_passive_;
  });
  if (found == waits_.end()) return {};
  const Wait& wait = **found;
  return Waiting{wait.describe_(), Clock::now() - wait.since_, wait.is_passive_};
}

}  // namespace perseus
