#pragma once

#include <mutex>
#include <thread>

#include "engine/stall_detector.h"
#include "monitor/timeline.h"

namespace perseus {

// Follows the log and runs the tasks, on worker threads or on a caller who is
// waiting anyway. Calls need the engine's lock, unless they say otherwise; those that are given it
// let go of it for a while.
class Executor {
 public:
  using Lock = std::unique_lock<std::mutex>;
  // Turns a batch of decisions into tasks.
  using Schedule = std::function<void(const std::vector<Ticket>&)>;

  Executor(const Topology& topology, const Options& options, std::mutex& mutex, Health& health,
           Timeline& timeline, Board::Seat& seat, ProcessSets& sets, Negotiator& negotiator,
           Ending& ending, StallDetector& stalls, const Wakeup& control);

  // These two take the lock themselves.
  void start(Schedule schedule);
  void stop();

  void push(Task task) { tasks_.push(std::move(task)); }
  bool is_idle() const { return tasks_.is_idle(); }
  // Takes the lock itself. If it returns true, the control thread is woken when a task ends.
  bool are_lanes_full();
  // Running tasks notice a failure themselves, and end once they have let go of the tensors.
  void fail_waiting_tasks();

  // Returns the error of the task's operations, if any.
  std::exception_ptr perform(Task& task, Lock& lock);
  void conclude(const Operations& operations, std::exception_ptr error);
  void wake_callers() { seat_.callers.ring(); }

  // Before its ticket is posted, for an operation whose caller will wait at once. Returns whether
  // that caller will run it, so that no worker is woken for it.
  bool expect_caller(Operation& operation);
  // See Engine::wait(). Leaves the operation's error to whoever asks for it.
  void wait(Operation& operation, const WaitOptions& options, Lock& lock);
  // Runs no task meanwhile. If `interrupt` throws, the lock is not held.
  void wait_until(Lock& lock, const std::function<bool()>& condition,
                  const std::function<void()>& interrupt = {});

 private:
  void work();
  bool suits_caller(const Operation& operation) const;
  bool attend(Operation& operation, StallDetector::Waiter& waiter, Lock& lock);
  bool has_work() const;
  void wake_worker_if_needed();
  void read_log();
  bool run_one_task(Lock& lock);

  const ThreadPolicy policy_;
  std::mutex& mutex_;
  Health& health_;
  Timeline& timeline_;
  Board::Seat& seat_;
  ProcessSets& sets_;
  Negotiator& negotiator_;
  Ending& ending_;
  StallDetector& stalls_;
  const Wakeup& control_;

  Schedule schedule_;
  TaskQueue tasks_;
  bool decisions_held_ = false;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace perseus
