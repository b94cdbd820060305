#include "engine/executor.h"

#include <algorithm>

#include "engine/tracing.h"
#include "support/escape.h"
#include "support/meter.h"
#include "support/threads.h"

namespace perseus {
namespace {

constexpr Duration kUntilRung = std::chrono::hours(1);
constexpr size_t kMostBytesForCaller = 16 << 10;

bool is_programs_sum(const Request& request) {
  const bool is_sum = request.kind == Kind::Allreduce || request.kind == Kind::ReduceScatter;
  return is_sum && !request.is_vote && request.resends.empty();
}

}  // namespace

Executor::Executor(const Topology& topology, const Options& options, std::mutex& mutex,
                   Health& health, Timeline& timeline, Board::Seat& seat, ProcessSets& sets,
                   Negotiator& negotiator, Ending& ending, StallDetector& stalls,
                   const Wakeup& control)
    : policy_(topology, options),
      mutex_(mutex),
      health_(health),
      timeline_(timeline),
      seat_(seat),
      sets_(sets),
      negotiator_(negotiator),
      ending_(ending),
      stalls_(stalls),
      control_(control),
      tasks_(options.lanes, policy_.concurrency) {}

void Executor::start(Schedule schedule) {
  schedule_ = std::move(schedule);
  try {
    for (int i = 0; i < policy_.concurrency; ++i) {
      workers_.push_back(start_thread("perseus-worker", [this] { work(); }));
    }
  } catch (const std::exception&) {
    stop();  // a thread that is not joined would abort the process
    throw;
  }
}

void Executor::stop() {
  Lock lock(mutex_);
  stopping_ = true;
  seat_.workers.ring();
  lock.unlock();
  for (std::thread& worker : workers_) worker.join();
}

bool Executor::are_lanes_full() {
  Lock lock(mutex_, std::try_to_lock);  // the holder may be waiting for a dead rank
  return lock && (decisions_held_ = tasks_.is_full());
}

void Executor::fail_waiting_tasks() {
  const std::exception_ptr error = health_.error();
  for (const Task& task : tasks_.take_waiting()) {
    for (const OperationPtr& operation : task.operations) operation->fail(error);
  }
}

void Executor::work() {
  for (bool lingered = false;;) {
    const uint32_t seen = seat_.workers.peek();
    Duration nap = kUntilRung;
    {
      Lock lock(mutex_);
      if (stopping_) return;
      const bool would_cut = has_work() && !tasks_.has_waiting() && !negotiator_.has_unread();
      if (would_cut && !lingered) {
        nap = policy_.linger;
      } else if (read_log(); run_one_task(lock)) {
        lingered = false;
        continue;
      }
    }
    lingered = nap != kUntilRung;
    seat_.workers.wait(seen, Duration::zero(), nap);
  }
}

bool Executor::has_work() const {
  if (health_.failed() || !tasks_.has_capacity()) return false;
  return tasks_.can_start() || negotiator_.can_read(/*may_cut=*/!tasks_.has_waiting());
}

void Executor::wake_worker_if_needed() {
  if (has_work()) seat_.workers.ring(1);
}

// Batches are cut only when a lane could start on one: while lanes are busy, operations gather.
void Executor::read_log() {
  try {
    while (has_work() && !tasks_.can_start()) {
      const std::vector<Ticket>* const batch = negotiator_.read_batch();
      if (!batch) break;
      schedule_(*batch);
    }
  } catch (const std::exception& error) {
    health_.fail_here(error);
  }
}

bool Executor::run_one_task(Lock& lock) {
  // A lane that a task has left halfway would pair the next task with the peers' previous one.
  if (health_.failed()) return false;
  auto task = tasks_.start();
  if (!task) return false;
  wake_worker_if_needed();
  const std::exception_ptr error = perform(*task, lock);
  tasks_.finish(*task);
  if (std::exchange(decisions_held_, false)) control_.ring();
  task->hand_over && !error ? task->hand_over(task->operations) : conclude(task->operations, error);
  return true;
}

std::exception_ptr Executor::perform(Task& task, Lock& lock) {
  Lane& lane = sets_.lane(task.set, task.lane);
  lock.unlock();
  std::exception_ptr error;
  try {
    std::optional<Meter::Transfer> transfer;
    if (!task.operations.empty()) transfer.emplace();
    const auto started = Clock::now();
    const Exchanger::Traffic before = lane.traffic();
    error = task.run(lane, task.operations);
    if (timeline_.is_on()) {
      const auto [sent, waited] = lane.traffic();
      trace_task(timeline_, task, lane.topology(), started,
                 {sent - before.bytes_sent, waited - before.waited});
    }
  } catch (const std::exception& fault) {
    if (!policy_.is_on_one_host) health_.await_diagnosis();
    health_.fail_here(fault);
    error = health_.error();
  }
  lock.lock();
  return error;
}

void Executor::conclude(const Operations& operations, std::exception_ptr error) {
  for (const OperationPtr& operation : operations) {
    --sets_.at(operation->request.set).running;
    if (!error && is_programs_sum(operation->request))
      meter().bytes_reduced += bytes_of(operation->request);
    error ? operation->fail(error) : operation->finish(Operation::State::Done);
  }
  ending_.report_if_drained();
  wake_callers();
}

// A caller runs no signal's handler meanwhile. So between hosts, where a task may take long, it is
// only for a lone small one, whose time is mostly that of waking threads.
bool Executor::suits_caller(const Operation& operation) const {
  if (policy_.is_on_one_host) return true;
  if (!policy_.callers_may_transfer) return false;
  const Request& request = operation.request;
  const bool is_small = request.kind == Kind::Allreduce && request.segments.size() == 1 &&
                        request.segments[0].count * size_of(request.type) <= kMostBytesForCaller;
  return is_small && !request.gpu && operation.is_undecided &&
         negotiator_.undecided().size() == 1 && tasks_.is_idle();
}

bool Executor::expect_caller(Operation& operation) {
  if (!suits_caller(operation)) return false;
  seat_.attending.fetch_add(1);  // until wait() takes over
  operation.is_attended.store(true, std::memory_order_relaxed);
  return true;
}

void Executor::wait(Operation& operation, const WaitOptions& options, Lock& lock) {
  const Escape escape(options.wants_out);
  const StallDetector::Wait wait = stalls_.begin_wait(operation, options);
  try {
    while (!attend(operation, *wait, lock)) {
      lock.unlock();
      if (options.interrupt) options.interrupt();
      lock.lock();
    }
  } catch (...) {
    if (!lock) lock.lock();
    stalls_.end_wait(wait);
    throw;
  }
  stalls_.end_wait(wait);
}

// Waits for about kWatchInterval, standing in for the workers if that suits. Returns whether the
// wait is over.
bool Executor::attend(Operation& operation, StallDetector::Waiter& waiter, Lock& lock) {
  bool works = operation.is_attended.load() || suits_caller(operation);
  if (works && !operation.is_attended.load()) seat_.attending.fetch_add(1);
  operation.is_attended.store(false, std::memory_order_relaxed);
  const auto leave_to_workers = [&] {
    if (!std::exchange(works, false)) return;
    seat_.attending.fetch_sub(1);
    wake_worker_if_needed();
  };
  const auto until = Clock::now() + kWatchInterval;
  const auto has_come = [&] { return operation.has_reached(waiter.options->until); };
  const auto is_over = [&] { return has_come() || waiter.has_ended; };
  while (!is_over() && Clock::now() < until) {
    const uint32_t seen = seat_.callers.peek();
    if (works) read_log();
    if (!policy_.is_on_one_host && tasks_.has_other_than(operation)) leave_to_workers();
    const bool has_worked = works && run_one_task(lock);
    if (has_come()) break;
    const auto now = Clock::now();
    const Duration left = operation.is_undecided ? waiter.options->at_most - waiter.waited.read(now)
                                                 : Duration::max();
    waiter.has_ended |= left <= Duration::zero();
    if (has_worked || waiter.has_ended) continue;
    const bool is_blocked = stalls_.note_waiting(waiter, now);
    // A worker of this rank may need the core.
    const Duration spin =
        works && !is_blocked && tasks_.is_idle() ? policy_.spin_of_callers : Duration::zero();
    const Duration nap = is_blocked ? kWatchInterval : StallDetector::kBlockedAfter;
    lock.unlock();
    seat_.callers.wait(seen, spin, std::min(left, nap));
    lock.lock();
  }
  leave_to_workers();
  return is_over();
}

void Executor::wait_until(Lock& lock, const std::function<bool()>& condition,
                          const std::function<void()>& interrupt) {
  while (!condition()) {
    const uint32_t seen = seat_.callers.peek();
    lock.unlock();
    if (!seat_.callers.wait(seen, Duration::zero(), kWatchInterval) && interrupt) interrupt();
    lock.lock();
  }
}

}  // namespace perseus
