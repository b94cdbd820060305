#pragma once

#include <list>
#include <mutex>

#include "engine/ending.h"
#include "engine/history.h"
#include "engine/join_state.h"
#include "engine/process_sets.h"
#include "engine/stall_verdict.h"
#include "engine/task.h"
#include "engine/wait_options.h"
#include "support/stopwatch.h"

namespace perseus {

// Knows what this rank's callers wait for, and for how long. When ranks are blocked it has them
// swap snapshots, and it carries out the verdict. Calls need the engine's lock.
class StallDetector {
 public:
  // A rank says that it is blocked after waiting this long with nothing being decided.
  static constexpr Duration kBlockedAfter = std::chrono::milliseconds(5);

  struct Waiter {
    const Operation* operation;
    const WaitOptions* options;
    Stopwatch waited = {};
    Duration last_complaint = {};
    Duration last_snapshot = {};
    bool has_asked_the_joined = false;
    bool is_in_snapshot = false;  // the latest
    bool has_ended = false;       // by giving way, or because its time is up
  };
  using Wait = std::list<Waiter>::iterator;

  StallDetector(const Topology& topology, const Options& options, std::mutex& mutex, Health& health,
                ProcessSets& sets, Negotiator& negotiator, JoinState& join, const Ending& ending);

  void note_submitted(const Request& request, uint64_t index) { history_.note(request, index); }
  // Returns whether the batch calls for swap_snapshots(), once it has been applied.
  bool note_batch(const std::vector<Ticket>& batch);

  Wait begin_wait(const Operation& operation, const WaitOptions& options);
  // Whenever a waiter finds nothing to do. Returns whether it has been so for kBlockedAfter.
  bool note_waiting(Waiter& waiter, Clock::time_point now);
  void end_wait(Wait wait) { waiters_.erase(wait); }

  // Has all ranks swap snapshots, though they may be busy.
  void call_for_snapshots();
  // The task that does so. The log is held until it has run.
  Task swap_snapshots();

 private:
  // What is made of a verdict, for people to read.
  struct Reports {
    bool stall;
    bool delay;
    bool error;
    bool any() const { return stall || delay || error; }
  };

  void note_blocked(Waiter& waiter, Duration waited, Duration quiet);
  Snapshot take_snapshot();
  Reports reports_for(const Verdict& verdict, const Snapshot& of_first) const;
  Operations make_answers(const Verdict& verdict, const Operation* join) const;
  void carry_out(const Verdict& verdict, Reports reports, const Operations& answers);
  void give_way(const Verdict& verdict);
  void complain(const Verdict& verdict, Reports reports);
  void attach_report(const Verdict& verdict);
  void post_answers(const Operations& answers);

  const Topology& topology_;
  const Options& options_;
  std::mutex& mutex_;
  Health& health_;
  ProcessSets& sets_;
  Negotiator& negotiator_;
  JoinState& join_;
  const Ending& ending_;

  History history_;
  std::list<Waiter> waiters_;
  uint64_t batches_read_ = 0;
  uint64_t blocked_at_ = 0;  // batches_read_ + 1 when this rank last said that it is blocked
  Clock::time_point last_batch_at_;
  bool stuck_ = false;          // the last verdict found no way out
  bool has_given_way_ = false;  // and not been blocked since
  bool has_called_for_snapshots_ = false;
  bool stall_reported_ = false;
  Clock::time_point next_delay_report_;
};

}  // namespace perseus
