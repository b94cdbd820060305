#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "agreement/board.h"
#include "control/control.h"
#include "engine/gpu_scheduler.h"
#include "engine/history.h"
#include "engine/options.h"
#include "engine/process_set.h"
#include "engine/standstill.h"
#include "engine/task.h"

namespace perseus {

struct WaitOptions {
  // Above 0, the wait ends if its process set is stuck and no stuck wait has a higher level.
  int give_way = 0;
  // The wait ends after this long, unless the operation has been agreed on. No other rank is told.
  Duration at_most = Duration::max();
  // Called now and then with no lock held. It may throw; the operation then stays in flight.
  std::function<void()> interrupt = {};
  std::function<bool()> wants_out = {};  // see Escape
  bool is_passive = false;               // on a helper's thread, so the rank may be busy meanwhile
  Duration limit = Duration::max();      // the job fails if some rank has not submitted it by then
  Operation::Stage until = Operation::Stage::Finished;
};

// One rank of a job. Requests are agreed on with the other ranks, fused, and run on lanes, by
// worker threads or, on a single host, by a caller who is waiting anyway. Any thread may call.
class Engine {
 public:
  Engine(Topology topology, const Options& options, Wiring wiring);
  ~Engine();

  // A name that is in use waits its turn, so its nth use pairs with the nth on the other ranks.
  // Throws std::invalid_argument if too much is pending or the set is unknown, and what
  // Gpu::mark() throws. A caller who will wait at once says so.
  OperationPtr submit(Request request, bool will_wait = false);

  // For an allreduce on the rank's first GPU that all ranks ask for at the same point of their
  // programs. It needs no ticket, and is with NCCL when this returns: after this rank's earlier
  // operations, and before whatever another library launches next. It cannot be withdrawn, and
  // leaves pieces that overflow to resend(). A set that has no NCCL lanes submits it as usual.
  OperationPtr submit_in_order(Request request, WaitOptions options = {});
  OperationPtr resend(const Operation& overflowed, const WaitOptions& options = {});
  ProgramOrder program_order();
  uint64_t gpu_ticket_order();

  // Each of `ranks` calls this, and they submit nothing to the set until all have.
  void add_set(uint32_t id, const std::vector<int>& ranks, SetWiring wiring);
  // All ranks of the job call this. What is decided in the set completes first.
  void remove_set(uint32_t id, const WaitOptions& options = {});

  Timeline& timeline() { return timeline_; }

  Gpu& gpu() { return gpu_scheduler_.gpu(); }
  // See GpuScheduler::lanes_of().
  int gpu_lanes(uint32_t set);

  // Returns true when the operation is done or withdrawn, or has come as far as the options ask,
  // and throws if it failed. Returns false if the options end the wait first; the operation then
  // stays in flight.
  bool wait(const OperationPtr& operation, const WaitOptions& options = {});

  // Has these streams of the calling thread wait for an operation that is Queued or further.
  void order_after(const OperationPtr& operation, const std::vector<GpuPlace>& places);
  // Waits until the GPU has finished all that a stream has been ordered after. Throws if one
  // of those has failed.
  void confirm(const WaitOptions& options = {});

  // Does not block. The operation then ends alike on all ranks that have submitted it: done if all
  // of them had, and otherwise withdrawn. Throws std::invalid_argument unless it is a named
  // gradient.
  void withdraw(const OperationPtr& operation);

  // Ends the job for all ranks: what has been agreed on is completed, and the rest fails with an
  // error that names this rank. Afterwards no request's memory is touched. If `interrupt` throws,
  // the job fails so that the others need not be waited for, and the exception is passed on.
  void shutdown(const std::function<void()>& interrupt = {});
  // The first half of that, which does not wait.
  void leave_after_exception();

  // Ends the job for all ranks at once, with an error that names this rank and the cause. Does
  // nothing once the job is ending, or a consequence would take the blame from the rank that left.
  void fail(const std::string& cause);

  // Whether the job ended by a fault, not by a shutdown.
  bool is_broken();
  // Valid once it has.
  const std::string& fault() const { return health_.cause(); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Waiter {
    const Operation* operation;
    const WaitOptions* options;
    Clock::time_point since;
    Duration last_complaint = {};
    Duration last_snapshot = {};
    bool has_asked_the_joined = false;
    bool is_in_snapshot = false;  // the latest
    bool has_ended = false;       // by giving way, or because its time is up
  };

  // In engine.cpp: from a request to its result.
  std::vector<Mark> mark(const std::vector<GpuPlace>& places);
  std::vector<Mark> mark_or_refuse(const Request& request);
  GpuScheduler::Services services_for_gpus();
  void work();
  bool has_work() const;
  bool run_one_task(Lock& lock);
  void schedule(const std::vector<Ticket>& batch);
  void apply(const Ticket& decision, std::vector<OperationPtr>& agreed);
  OperationPtr take_decided(uint64_t key);
  void run(Task& task, Lock& lock);
  std::exception_ptr perform(Task& task, Lock& lock);
  void conclude(const Operations& operations, std::exception_ptr error);
  void post(const Ticket* tickets, size_t count, bool cut = true);
  void wake_worker_if_needed();

  // In engine_waiting.cpp: callers.
  bool attend(Operation& operation, Waiter& waiter, Lock& lock);
  void wait_quietly(const OperationPtr& operation, const WaitOptions& options, Lock& lock);
  void note_blocked(Waiter& waiter, Duration quiet);

  // In engine_standstill.cpp.
  void call_for_snapshots();
  bool needs_snapshots(const Ticket& decision, size_t batch_size) const;
  Snapshot take_snapshot();
  void schedule_standstill();
  Operations make_answers(const Verdict& verdict, const Operation* join);
  void post_answers(const Operations& answers, const OperationPtr& join);
  void give_way(const Verdict& verdict);
  void attach_report(const Verdict& verdict);
  void complain(const Verdict& verdict);

  // In engine_sets.cpp: process sets, and ranks that have joined.
  ProcessSet& set_for(const Request& request);
  void close_set(uint32_t id);
  void replay();
  void compare_replays();
  void end_unequal_replays();
  void note_join(int rank);
  OperationPtr keep_open(const OperationPtr& join);
  void end_join(Operation& join);

  // In engine_ending.cpp.
  void leave(bool has_raised);
  bool is_idle() const;
  std::exception_ptr job_error() const;
  void close(std::exception_ptr cause);
  void fail_undecided(std::optional<uint32_t> set, std::exception_ptr error);
  void wait_until(Lock& lock, const std::function<bool()>& condition,
                  const std::function<void()>& interrupt = {});
  void report_if_drained();
  void await_diagnosis() const;
  void fail_from(const std::exception& error);
  void on_failure();

  const Topology topology_;
  const Options options_;
  const Layout layout_;
  const bool callers_work_;  // a caller inside a transport could not be interrupted
  Health health_;
  Timeline timeline_;
  std::shared_ptr<Mapping> memory_;
  Board board_;
  std::deque<Lane> lanes_;

  std::mutex mutex_;  // guards what follows, and the reading of the board's log
  std::unordered_map<uint64_t, OperationPtr> undecided_;
  // The tally takes one ticket a key from each rank, so later uses of a key wait here, in order.
  std::multimap<uint64_t, OperationPtr> successors_;
  History history_;
  GpuScheduler gpu_scheduler_;
  TaskQueue tasks_;
  std::list<Waiter> waiters_;
  std::vector<Ticket> batch_;
  std::map<uint32_t, std::unique_ptr<ProcessSet>> sets_;
  uint64_t batches_read_ = 0;
  uint64_t blocked_at_ = 0;  // batches_read_ + 1 when this rank last said that it is blocked
  Clock::time_point last_batch_at_;
  bool stuck_ = false;          // the last standstill found no way out
  bool has_given_way_ = false;  // and not been blocked since
  // The log is not read from a snapshot to its verdict, which could else answer a key that has been
  // decided meanwhile, and so end the next operation of that name.
  bool awaits_verdict_ = false;
  bool has_called_for_snapshots_ = false;
  bool stall_reported_ = false;
  Clock::time_point next_delay_report_;
  bool decisions_held_ = false;

  int joined_count_ = 0;  // by the log
  int last_to_join_ = -1;
  bool has_joined_ = false;

  std::deque<OperationPtr> replayed_;  // the first is running
  std::condition_variable replay_is_due_;
  std::optional<uint64_t> replay_count_;  // how many were accepted, once a set replays

  std::exception_ptr closed_;  // why no operation is accepted any more
  bool left_in_order_ = false;
  bool drained_ = false;
  bool all_drained_ = false;
  bool stopping_ = false;

  std::mutex shutdown_mutex_;
  std::unique_ptr<Control> control_;
  std::vector<std::thread> workers_;
};

}  // namespace perseus
