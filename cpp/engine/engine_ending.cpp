#include "engine/engine.h"

// A shutdown is an event in the log, so all ranks agree on which operations came before it. Those
// are completed, and the leaving rank stays until every rank has said that it is done with them.
// After that, nobody minds a link that closes.

namespace perseus {
namespace {

// How long a broken transport waits for the control channel to name the rank at fault.
constexpr Duration kDiagnosisTime = std::chrono::seconds(1);

}  // namespace

void Engine::shutdown(const std::function<void()>& interrupt) {
  std::lock_guard one_at_a_time(shutdown_mutex_);
  Lock lock(mutex_);
  if (stopping_) return;
  // A slower rank may have yet to launch what this one has put in program order.
  const auto is_confirmed = [this] { return closed_ || gpu_scheduler_.unconfirmed().empty(); };
  const auto is_over = [this] {
    return closed_ && is_idle() && (all_drained_ || health_.failed());
  };
  std::exception_ptr interruption;
  try {
    wait_until(lock, is_confirmed, interrupt);
    leave(false);
    wait_until(lock, is_over, interrupt);
  } catch (const std::exception&) {
    interruption = std::current_exception();
    fail_from(std::runtime_error("it was interrupted while it shut down"));
    lock.lock();
    wait_until(lock, is_over);
  }
  stopping_ = true;
  board_.seat().workers.ring();
  replay_is_due_.notify_one();
  lock.unlock();
  for (std::thread& worker : workers_) worker.join();
  gpu().close();
  control_.reset();
  timeline_.stop();
  if (interruption) std::rethrow_exception(interruption);
}

void Engine::leave_after_exception() {
  Lock lock(mutex_);
  leave(true);
}

void Engine::fail(const std::string& cause) {
  Lock lock(mutex_);
  if (!closed_) fail_from(std::runtime_error(cause));
}

void Engine::leave(bool has_raised) {
  if (closed_) return;
  const uint64_t who = topology_.rank() | (has_raised ? Ticket::kHasRaised : 0);
  const Ticket leaving{Ticket::kLeave, who, Ticket::kImmediate};
  post(&leaving, 1);
}

void Engine::wait_until(Lock& lock, const std::function<bool()>& condition,
                        const std::function<void()>& interrupt) {
  Bell& bell = board_.seat().callers;
  while (!condition()) {
    const uint32_t seen = bell.peek();
    lock.unlock();
    if (!bell.wait(seen, Duration::zero(), kWatchInterval) && interrupt) interrupt();
    lock.lock();
  }
}

bool Engine::is_idle() const {
  return tasks_.is_idle() && replayed_.empty() && gpu_scheduler_.is_idle();
}

std::exception_ptr Engine::job_error() const {
  return std::make_exception_ptr(JobError(health_.cause()));
}

bool Engine::is_broken() {
  Lock lock(mutex_);
  // At the end links close in any order. But a rank that is silent would hold up its launcher.
  return health_.failed() &&
         (!(left_in_order_ && drained_) || Control::is_silence(health_.cause()));
}

void Engine::close(std::exception_ptr cause) {
  closed_ = std::move(cause);
  fail_undecided(std::nullopt, closed_);
}

void Engine::fail_undecided(std::optional<uint32_t> set, std::exception_ptr error) {
  const auto fail_in = [&](auto& operations) {
    for (auto entry = operations.begin(); entry != operations.end();) {
      Operation& operation = *entry->second;
      if (set && operation.request.set != *set) {
        ++entry;
        continue;
      }
      operation.is_undecided = false;
      operation.fail(error);
      entry = operations.erase(entry);
    }
  };
  fail_in(undecided_);
  fail_in(successors_);
}

void Engine::report_if_drained() {
  if (!left_in_order_ || drained_ || !is_idle() || health_.failed()) return;
  drained_ = true;
  const Ticket drained{Ticket::kDrained, 0, 0};
  post(&drained, 1);
}

void Engine::await_diagnosis() const {
  const auto deadline = Clock::now() + kDiagnosisTime;
  while (!health_.failed() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

// The control thread tells the other ranks, and then calls on_failure().
void Engine::fail_from(const std::exception& error) {
  health_.fail(topology_.who(topology_.rank()) + " failed: " + error.what());
  control_->wake();
}

// Running tasks notice the failure themselves, and fail their operations once they have let go of
// the tensors.
void Engine::on_failure() {
  Lock lock(mutex_);
  const auto error = job_error();
  if (!closed_) close(error);
  for (const Task& task : tasks_.take_waiting()) {
    for (const OperationPtr& operation : task.operations) operation->fail(error);
  }
  gpu_scheduler_.on_failure();
  const bool running = !tasks_.is_idle() || !replayed_.empty();
  std::vector<Lane*> lanes;
  for (Lane& lane : lanes_) lanes.push_back(&lane);
  for (const auto& [id, set] : sets_) {
    if (set->lane) lanes.push_back(&*set->lane);
  }
  board_.seat().callers.ring();
  lock.unlock();
  if (!running) return;
  for (Lane* lane : lanes) {
    try {
      lane->abort();
    } catch (const std::exception&) {
      // The job has its cause already, and the other lanes still have to be released.
    }
  }
}

}  // namespace perseus
