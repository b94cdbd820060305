#include <algorithm>
#include <cstdio>

#include "engine/engine.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;

// A rank says that it is blocked after waiting this long with nothing being decided.
constexpr Duration kBlockedAfter = 5ms;
// How often ranks that are stuck compare notes again.
constexpr Duration kStuckInterval = 500ms;
constexpr double kSecondsBeforeStallReport = 3;

}  // namespace

void Engine::wait(const OperationPtr& operation, const WaitOptions& options) {
  Lock lock(mutex_);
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
  operation->throw_if_failed();
}

// Waits for about kWatchInterval, standing in for the workers on a single host. Returns whether the
// operation has finished.
bool Engine::attend(Operation& operation, Waiter& waiter, Lock& lock) {
  Board::Seat& seat = board_.seat();
  if (callers_work_ && !operation.is_attended.load()) seat.attending.fetch_add(1);
  operation.is_attended.store(false, std::memory_order_relaxed);
  const auto until = Clock::now() + kWatchInterval;
  while (!operation.is_finished() && Clock::now() < until) {
    const uint32_t seen = seat.callers.peek();
    if ((callers_work_ && run_one_task(lock)) || operation.is_finished()) continue;
    const Duration quiet = Clock::now() - std::max(waiter.since, last_batch_at_);
    const bool fresh = quiet < kBlockedAfter;
    if (!fresh) note_blocked(waiter, quiet);
    // A worker of this rank may need the core.
    const Duration spin = fresh && tasks_.is_idle() ? layout_.spin : Duration::zero();
    lock.unlock();
    seat.callers.wait(seen, spin, fresh ? kBlockedAfter : kWatchInterval);
    lock.lock();
  }
  if (callers_work_) {
    seat.attending.fetch_sub(1);
    wake_worker_if_needed();
  }
  return operation.is_finished();
}

// When all ranks have said this after the same batch, the tally decides on a standstill.
void Engine::note_blocked(Waiter& waiter, Duration quiet) {
  const auto posted = undecided_.find(waiter.operation->ticket.key);
  if (closed_ || posted == undecided_.end()) return;
  const auto now = Clock::now();
  // A plea would be wasted on an operation that still waits its turn: no snapshot shows it.
  const bool is_posted = posted->second.get() == waiter.operation;
  if (is_posted && now - waiter.since >= waiter.options->patience && now >= waiter.next_plea) {
    waiter.next_plea = now + options_.timeout;
    const Ticket plea{Ticket::kStandstill, 0, Ticket::kImmediate};
    post(&plea, 1);
  } else if (blocked_at_ != batches_read_ + 1 && !(stuck_ && quiet < kStuckInterval)) {
    blocked_at_ = batches_read_ + 1;
    const Ticket blocked{Ticket::kStandstill, blocked_at_, Ticket::kSupersedes};
    post(&blocked, 1);
  }
}

void Engine::schedule_standstill() {
  stuck_ = true;
  awaits_verdict_ = true;
  Snapshot snapshot;
  for (const auto& [key, operation] : undecided_) {
    const auto waiter =
        std::find_if(waiters_.begin(), waiters_.end(),
                     [key = key](const Waiter& w) { return w.operation->ticket.key == key; });
    const bool is_awaited = waiter != waiters_.end();
    const Request& request = operation->request;
    snapshot.pending.push_back({key, operation->unnamed_index, request.name, operation->label(),
                                Description(request).text(), request.is_gradient, is_awaited});
    if (!is_awaited) continue;
    const Duration waited = Clock::now() - waiter->since;
    snapshot.seconds_waited = to_seconds(waited);
    snapshot.can_give_way |= waiter->options->can_give_way;
    snapshot.out_of_patience |= waited >= waiter->options->patience;
  }
  tasks_.push({{}, [this, own = snapshot.serialize()](Lane& lane, const auto&) {
                 std::vector<Snapshot> all;
                 for (const auto& bytes : lane.gather(own)) all.push_back(Snapshot::parse(bytes));
                 carry_out(judge(all, topology_.rank(), to_seconds(options_.timeout)));
                 return std::exception_ptr();
               }});
}

void Engine::carry_out(const Verdict& verdict) {
  Lock lock(mutex_);
  awaits_verdict_ = false;
  if (closed_) return;
  if (!verdict.report.empty() && verdict.seconds_stuck >= kSecondsBeforeStallReport &&
      !std::exchange(stall_reported_, true) && topology_.rank() == 0) {
    std::fprintf(stderr,
                 "perseus: every rank is waiting, for different operations. This becomes an error "
                 "after %g s (GLOO_TIMEOUT_SECONDS).%s\n",
                 to_seconds(options_.timeout), verdict.report.c_str());
  }
  std::vector<Ticket> tickets;
  for (const Answer& answer : verdict.answers) {
    // The answer takes the place of this rank's own unnamed operation of that number.
    unnamed_count_ = std::max(unnamed_count_, answer.unnamed_index);
    Request request;
    request.name = answer.name;
    request.refusal = answer.refusal;
    auto operation =
        std::make_shared<Operation>(std::move(request), answer.unnamed_index, answer.ticket);
    if (undecided_.try_emplace(answer.ticket.key, std::move(operation)).second) {
      tickets.push_back(answer.ticket);
    }
  }
  post(tickets.data(), tickets.size());
}

}  // namespace perseus
