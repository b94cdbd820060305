#include "engine/task.h"

#include <algorithm>

namespace perseus {

template <typename Visit>
void TaskQueue::for_each_output(const Task& task, Visit visit) const {
  if (concurrency_ == 1) return;
  for (const OperationPtr& operation : task.operations) {
    for (const Segment& segment : operation->request.segments) {
      if (segment.out) visit(segment.out);
    }
  }
}

void TaskQueue::push(Task task) {
  for_each_output(task, [&](const std::byte* out) { task.follows_all |= outputs_.count(out) > 0; });
  for_each_output(task, [&](const std::byte* out) { outputs_.insert(out); });
  task.lane = next_lane_;
  next_lane_ = (next_lane_ + 1) % static_cast<int>(lane_is_busy_.size());
  waiting_.push_back(std::move(task));
}

std::deque<Task>::const_iterator TaskQueue::first_startable() const {
  if (!has_capacity()) return waiting_.end();
  if (running_ == 0) return waiting_.begin();
  const auto found = std::find_if(waiting_.begin(), waiting_.end(), [&](const Task& task) {
    return task.follows_all || !lane_is_busy_[task.lane];
  });
  return found != waiting_.end() && found->follows_all ? waiting_.end() : found;
}

bool TaskQueue::can_start() const { return first_startable() != waiting_.end(); }

std::optional<Task> TaskQueue::start() {
  const auto found = first_startable();
  if (found == waiting_.end()) return std::nullopt;
  Task task = std::move(waiting_[found - waiting_.cbegin()]);
  waiting_.erase(found);
  lane_is_busy_[task.lane] = true;
  ++running_;
  return task;
}

void TaskQueue::finish(const Task& task) {
  lane_is_busy_[task.lane] = false;
  --running_;
  for_each_output(task, [&](const std::byte* out) { outputs_.erase(outputs_.find(out)); });
}

}  // namespace perseus
