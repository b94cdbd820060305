#include <algorithm>

#include "engine/engine.h"
#include "support/escape.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;

// A rank says that it is blocked after waiting this long with nothing being decided.
constexpr Duration kBlockedAfter = 5ms;
// How often ranks that are stuck compare notes again.
constexpr Duration kStuckInterval = 500ms;
// The ranks outside a process set may never be blocked, so one that waits inside calls for
// snapshots: after this long, and then whenever the wait has doubled.
constexpr Duration kBlockedInSetAfter = 50ms;
constexpr int kSnapshotsInTimeout = 8;

}  // namespace

bool Engine::wait(const OperationPtr& operation, const WaitOptions& options) {
  Lock lock(mutex_);
  wait_quietly(operation, options, lock);
  operation->throw_if_failed();
  return operation->has_reached(options.until);
}

// Leaves the operation's error to whoever asks for it.
void Engine::wait_quietly(const OperationPtr& operation, const WaitOptions& options, Lock& lock) {
  const Escape escape(options.wants_out);
  const auto waiter = waiters_.insert(waiters_.end(), {operation.get(), &options, Clock::now()});
  try {
    while (!attend(*operation, *waiter, lock)) {
      lock.unlock();
      if (options.interrupt) options.interrupt();
      lock.lock();
    }
  } catch (...) {
    if (!lock) lock.lock();
    waiters_.erase(waiter);
    throw;
  }
  waiters_.erase(waiter);
}

// After a failure no stream may go on unnoticed, so the operation's end is waited for instead.
void Engine::order_after(const OperationPtr& operation, const std::vector<GpuPlace>& places) {
  Lock lock(mutex_);
  if (health_.failed()) wait_quietly(operation, {}, lock);
  operation->throw_if_failed();
  operation->is_used_early |= !operation->is_finished();
  const std::vector<Mark> ends = operation->ends();
  lock.unlock();
  for (const GpuPlace& place : places) gpu().make_wait(place, ends);
}

void Engine::confirm(const WaitOptions& options) {
  Lock lock(mutex_);
  for (const OperationPtr& operation : gpu_scheduler_.unconfirmed()) {
    wait_quietly(operation, options, lock);
    operation->throw_if_failed();
  }
}

// Waits for about kWatchInterval, standing in for the workers on a single host. Returns whether the
// wait is over.
bool Engine::attend(Operation& operation, Waiter& waiter, Lock& lock) {
  Board::Seat& seat = board_.seat();
  if (callers_work_ && !operation.is_attended.load()) seat.attending.fetch_add(1);
  operation.is_attended.store(false, std::memory_order_relaxed);
  const auto until = Clock::now() + kWatchInterval;
  const auto has_come = [&] { return operation.has_reached(waiter.options->until); };
  const auto is_over = [&] { return has_come() || waiter.has_ended; };
  while (!is_over() && Clock::now() < until) {
    const uint32_t seen = seat.callers.peek();
    const bool has_worked = callers_work_ && run_one_task(lock);
    if (has_come()) break;
    const auto now = Clock::now();
    const Duration left =
        operation.is_undecided ? waiter.options->at_most - (now - waiter.since) : Duration::max();
    waiter.has_ended |= left <= Duration::zero();
    if (has_worked || waiter.has_ended) continue;
    const Duration quiet = now - std::max(waiter.since, last_batch_at_);
    const bool fresh = quiet < kBlockedAfter;
    if (now - waiter.since >= kBlockedAfter) note_blocked(waiter, quiet);
    // A worker of this rank may need the core.
    const Duration spin = fresh && tasks_.is_idle() ? layout_.spin : Duration::zero();
    lock.unlock();
    seat.callers.wait(seen, spin, std::min(left, fresh ? kBlockedAfter : kWatchInterval));
    lock.lock();
  }
  if (callers_work_) {
    seat.attending.fetch_sub(1);
    wake_worker_if_needed();
  }
  return is_over();
}

// When all ranks have said this after the same batch, the tally decides on a standstill.
void Engine::note_blocked(Waiter& waiter, Duration quiet) {
  if (!waiter.operation->is_undecided) return;
  const Duration waited = Clock::now() - waiter.since;
  const Duration limit = std::min(options_.stall_limit, waiter.options->limit);
  const Duration longest = std::min(limit, options_.stall_warning);
  const Duration interval =
      std::clamp<Duration>(waiter.last_snapshot, kBlockedInSetAfter,
                           std::max(kBlockedInSetAfter, options_.timeout / kSnapshotsInTimeout));
  if (waited - waiter.last_complaint >= longest ||
      (waited >= limit && waiter.last_complaint < limit)) {
    waiter.last_complaint = waited;
    call_for_snapshots();
  } else if (waiter.options->is_passive) {
    return;
  } else if (joined_count_ > 0 && !has_joined_ &&
             !std::exchange(waiter.has_asked_the_joined, true)) {
    call_for_snapshots();  // for a process set, they answer only what is waited for
  } else if (stuck_ && waiter.options->give_way > 0 && !waiter.is_in_snapshot) {
    call_for_snapshots();  // here is a way out that the last verdict did not know of
  } else if (const bool may_be_stuck_still = std::exchange(has_given_way_, false);
             waiter.operation->request.set != 0 &&
             (may_be_stuck_still || waited >= waiter.last_snapshot + interval)) {
    waiter.last_snapshot = waited;
    call_for_snapshots();
  } else if (quiet >= kBlockedAfter && blocked_at_ != batches_read_ + 1 &&
             !(stuck_ && quiet < kStuckInterval)) {
    blocked_at_ = batches_read_ + 1;
    const Ticket blocked{Ticket::kStandstill, blocked_at_, Ticket::kSupersedes};
    post(&blocked, 1);
  }
}

}  // namespace perseus
