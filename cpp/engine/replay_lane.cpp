#include "engine/replay_lane.h"

#include "engine/execute.h"
#include "support/threads.h"

namespace perseus {

void ReplayLane::start() {
  if (stopping_ || has_started_) return;
  thread_ = start_thread("perseus-replay", [this] { run(); });
  has_started_ = true;
}

void ReplayLane::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_one();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

void ReplayLane::push(OperationPtr operation) {
  ++pushed_count_;
  queue_.push_back(std::move(operation));
  changed_.notify_one();
}

void ReplayLane::run() {
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    Task task{{queue_.front()}, execute, {}, queue_.front()->request.set};
    const std::exception_ptr error =
        health_.failed() ? health_.error() : executor_.perform(task, lock);
    queue_.pop_front();
    executor_.conclude(task.operations, error);
  }
}

}  // namespace perseus
