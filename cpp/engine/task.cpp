#include "engine/task.h"

#include <algorithm>

namespace perseus {

void TaskQueue::push(Task task) {
  task.lane = next_lane_;
  next_lane_ = (next_lane_ + 1) % static_cast<int>(lane_is_busy_.size());
  waiting_.push_back(std::move(task));
}

std::deque<Task>::const_iterator TaskQueue::first_startable() const {
  if (!has_capacity()) return waiting_.end();
  return std::find_if(waiting_.begin(), waiting_.end(),
                      [&](const Task& task) { return !lane_is_busy_[task.lane]; });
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
}

}  // namespace perseus
