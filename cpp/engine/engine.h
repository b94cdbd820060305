#pragma once

#include "control/control.h"
#include "engine/gpu_scheduler.h"
#include "engine/replay_lane.h"
#include "monitor/status_server.h"
#include "negotiation/eager.h"

namespace perseus {

// One rank of a job. Requests are negotiated with the other ranks, fused, and run on lanes. The
// engine owns the parts that do so and their one lock, and hands each request and each decision to
// the part that it concerns. Any thread may call.
class Engine {
 public:
  Engine(Topology topology, const Options& options, Wiring wiring);
  ~Engine();

  // A name that is in use waits its turn, so its nth use pairs with the nth on the other ranks.
  // Throws std::invalid_argument if too much is pending or the set is unknown, and what
  // Gpu::mark() throws. A caller who will wait at once says so.
  OperationPtr submit(Request request, bool will_wait = false);

  // After submit() with `will_wait`, for a caller who has something to do before it waits. If the
  // operation is decided, the caller runs it now, which is quicker than waking a worker. It waits
  // for no decision, and leaves any error to wait().
  void run_if_decided(const OperationPtr& operation, WaitOptions options = {});

  // For the whole job's allreduce of one segment of host memory, which has no options but its type,
  // op and average. Returns whether it is done, which takes all ranks to come here within
  // microseconds and with nothing in flight. If not, nothing has happened, and it is to be
  // submitted.
  bool allreduce_eagerly(const Request& request);

  // For an allreduce on the rank's first GPU that all ranks ask for at the same point of their
  // programs. It needs no ticket, and is with NCCL when this returns: after this rank's earlier
  // operations, and before whatever another library launches next. It cannot be withdrawn, and
  // leaves pieces that overflow to resend(). A set that has no NCCL lanes submits it as usual.
  OperationPtr submit_in_order(Request request, WaitOptions options = {});
  OperationPtr resend(const Operation& overflowed, const WaitOptions& options = {});
  ProgramOrder program_order();
  uint64_t gpu_ticket_order();

  // Each of `ranks` calls this, and they submit nothing to the set until all have.
  void add_set(uint32_t id, const std::vector<int>& ranks, const SetWiring& wiring);
  // All ranks of the job call this. What is decided in the set completes first.
  void remove_set(uint32_t id, const WaitOptions& options = {});
  // The same for a set that only its own ranks know of, which all call this, when they like. One
  // that waits for an operation of a rank that has called it ends the job, naming that rank.
  void release_set(uint32_t id, const WaitOptions& options = {});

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

  // Nothing unless the job has ended by a fault, as opposed to a shutdown.
  std::optional<Failure> fault();

 private:
  using Lock = Executor::Lock;

  void retire_set(uint32_t id, uint32_t among, const WaitOptions& options);
  void close_set(uint32_t id);
  void schedule(const std::vector<Ticket>& batch);
  void apply(const Ticket& decision, Operations& agreed);
  void on_failure();

  const Topology topology_;
  const Options options_;
  const Wakeup control_wakeup_;
  Health health_;
  Watch watch_;
  const std::shared_ptr<Network> network_;
  Mail mail_;
  Timeline timeline_;
  StatusServer status_;
  const std::shared_ptr<Mapping> memory_;
  Board board_;
  const bool can_be_eager_;  // on a single host, with a core for each rank

  std::mutex mutex_;  // guards these parts. Each knows only those above it.
  EagerExchange eager_;
  ProcessSets sets_;
  Negotiator negotiator_;
  JoinState join_;
  Ending ending_;
  StallDetector stalls_;
  Executor executor_;
  ReplayLane replay_;
  GpuScheduler gpu_scheduler_;

  std::mutex shutdown_mutex_;
  std::optional<Control> control_;  // until the shutdown
};

}  // namespace perseus
