#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "engine/operation.h"

namespace perseus {

// What a lane does in one go: some fused operations, or the engine's own business.
struct Task {
  std::vector<OperationPtr> operations;
  // Returns the error of the operations, if any. Throwing ends the job.
  std::function<std::exception_ptr(Lane&, const std::vector<OperationPtr>&)> run;
  // If set, a task that has succeeded passes its operations to this, and they are not done yet.
  std::function<void(const Operations&)> hand_over = {};
  uint32_t set = 0;
  bool is_disputed = false;  // the ranks' requests differ, perhaps in their lanes too
  uint64_t lane = 0;         // the job's lanes come first, then one for each process set
  bool follows_all = false;  // it writes a tensor that an earlier task writes too
};

// Tasks in their agreed order. They go to the lanes in turn, never to whichever is idle, since all
// ranks must make the same choice. The caller does the locking.
class TaskQueue {
 public:
  // At most `concurrency` tasks run at once. Ranks may differ in that without deadlock, because the
  // oldest task that can start always starts first. Tasks that write the same tensor, as the
  // entries of a state_dict with tied weights do, never run side by side.
  TaskQueue(int lanes, int concurrency) : lanes_(lanes), concurrency_(concurrency) {}

  void push(Task task);

  bool can_start() const;
  std::optional<Task> start();
  void finish(const Task& task);

  bool has_waiting() const { return !waiting_.empty(); }
  bool has_other_than(const Operation& operation) const;  // waiting
  bool has_capacity() const { return busy_lanes_.size() < concurrency_; }
  bool is_idle() const { return waiting_.empty() && busy_lanes_.empty(); }
  bool is_full() const { return waiting_.size() + busy_lanes_.size() >= lanes_; }

  std::deque<Task> take_waiting() { return std::exchange(waiting_, {}); }

 private:
  std::deque<Task>::const_iterator first_startable() const;

  template <typename Visit>
  void for_each_output(const Task& task, Visit visit) const;

  std::deque<Task> waiting_;
  std::unordered_multiset<const std::byte*> outputs_;  // of the waiting and the running tasks
  std::vector<uint64_t> busy_lanes_;
  size_t lanes_;
  size_t concurrency_;
  uint64_t turns_ = 0;
};

}  // namespace perseus
