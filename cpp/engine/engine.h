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
#include "engine/history.h"
#include "engine/options.h"
#include "engine/process_set.h"
#include "engine/standstill.h"
#include "engine/task.h"
#include "gpu/gpu.h"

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
};

// One rank of a job. Requests are agreed on with the other ranks, fused, and run on lanes, by
// worker threads or, on a single host, by a caller who is waiting anyway. Any thread may call.
class Engine {
 public:
  Engine(Topology topology, const Options& options, Wiring wiring);
  ~Engine();

  // A name that is in use waits its turn, so its nth use pairs with the nth on the other ranks.
  // Throws std::invalid_argument if too much is pending or the set is unknown, and what
  // Gpu::mark_ready() throws. A caller who will wait at once says so.
  OperationPtr submit(Request request, bool will_wait = false);

  // Each of `ranks` calls this, and they submit nothing to the set until all have.
  void add_set(uint32_t id, const std::vector<int>& ranks, SetWiring wiring);
  // All ranks of the job call this. What is decided in the set completes first.
  void remove_set(uint32_t id, const WaitOptions& options = {});

  Timeline& timeline() { return timeline_; }

  // Makes this the rank's GPU, as the first request on it would. Throws if it has another.
  void claim_gpu(int device);
  std::optional<int> claimed_gpu() { return gpu_.ordinal(); }

  // Returns true when the operation is done or withdrawn, and throws if it failed. Returns false if
  // the options end the wait first; the operation then stays in flight.
  bool wait(const OperationPtr& operation, const WaitOptions& options = {});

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

  struct Continuation {
    Operations operations;  // those that nothing else would fail
    std::function<void()> resume;
  };

  // In engine.cpp: from a request to its result.
  void work();
  bool has_work() const;
  bool run_one_task(Lock& lock);
  void schedule(const std::vector<Ticket>& batch);
  void apply(const Ticket& decision, std::vector<OperationPtr>& agreed);
  OperationPtr take_decided(uint64_t key);
  void push(Operations operations, decltype(Task::run) run,
            decltype(Task::hand_over) hand_over = {});
  void run(Task& task, Lock& lock);
  std::exception_ptr perform(Task& task, Lock& lock);
  void conclude(const Operations& operations, std::exception_ptr error);
  void post(const Ticket* tickets, size_t count, bool cut = true);
  void wake_worker_if_needed();

  // In engine_waiting.cpp: callers.
  bool attend(Operation& operation, Waiter& waiter, Lock& lock);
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

  // In engine_gpu.cpp.
  GpuHooks gpu_hooks();
  std::vector<Mark> record_marks(const Request& request);
  std::vector<Mark> mark_ready(const Request& request);
  void schedule_on_gpu(Operations group);
  void schedule_gpu_set_up(ProcessSet& set);
  void schedule_stall_inquiry();
  void launch(const Operations& operations, Collective collective);
  void continue_later(uint32_t set, uint64_t key, Continuation continuation);
  bool resume_continuation(uint64_t key);
  void fail_waiting_gpu_work();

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
  Gpu gpu_;

  std::mutex mutex_;  // guards what follows, and the reading of the board's log
  std::unordered_map<uint64_t, OperationPtr> undecided_;
  // The tally takes one ticket a key from each rank, so later uses of a key wait here, in order.
  std::multimap<uint64_t, OperationPtr> successors_;
  History history_;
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
  // Nor during a GPU's set-up, which would wait for a collective that a peer cannot launch yet.
  int gpu_set_ups_ = 0;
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

  std::unordered_map<uint64_t, Continuation> continuations_;
  size_t launched_ = 0;  // groups of operations that the GPU's launcher has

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
