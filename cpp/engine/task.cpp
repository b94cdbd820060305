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
  const size_t lanes = task.operations.empty() || task.is_disputed
                           ? lanes_
                           : std::min<size_t>(lanes_, task.operations[0]->request.lanes);
  task.lane = task.set == 0 ? turns_++ % lanes : lanes_ + task.set - 1;
  waiting_.push_back(std::move(task));
}

std::deque<Task>::const_iterator TaskQueue::first_startable() const {
  if (!has_capacity()) return waiting_.end();
  if (busy_lanes_.empty()) return waiting_.begin();
  const auto found = std::find_if(waiting_.begin(), waiting_.end(), [&](const Task& task) {
    return task.follows_all || std::count(busy_lanes_.begin(), busy_lanes_.end(), task.lane) == 0;
  });
  return found != waiting_.end() && found->follows_all ? waiting_.end() : found;
}

bool TaskQueue::has_other_than(const Operation& operation) const {
  return std::any_of(waiting_.begin(), waiting_.end(), [&](const Task& task) {
    return task.operations.size() != 1 || task.operations[0].get() != &operation;
  });
}

bool TaskQueue::can_start() const { return first_startable() != waiting_.end(); }

std::optional<Task> TaskQueue::start() {
  const auto found = first_startable();
  if (found == waiting_.end()) return std::nullopt;
  Task task = std::move(waiting_[found - waiting_.cbegin()]);
  waiting_.erase(found);
  busy_lanes_.push_back(task.lane);
  return task;
}

void TaskQueue::finish(const Task& task) {
  busy_lanes_.erase(std::find(busy_lanes_.begin(), busy_lanes_.end(), task.lane));
  for_each_output(task, [&](const std::byte* out) { outputs_.erase(outputs_.find(out)); });
}

}  // namespace perseus
