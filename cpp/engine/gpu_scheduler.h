#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "engine/executor.h"
#include "gpu/gpu.h"

namespace perseus {

// Brings operations on GPU memory to NCCL, which needs them in one order on all ranks.
//
// That is the order of the log. Whatever takes a time of its own on each rank (finding out the
// ranks' GPUs, allocating a gather's output, opening a lane, noticing an overflow) ends in a
// continuation: a ticket that all ranks post, and whose place in the log is where the work goes on.
// Requests that are in program order need no ticket, and come after all earlier ones.
//
// Calls need the engine's lock, unless they say otherwise.
class GpuScheduler {
 public:
  GpuScheduler(const Options& options, int concurrency, std::mutex& mutex, Health& health,
               Timeline& timeline, ProcessSets& sets, Negotiator& negotiator, Executor& executor);

  // Needs no lock.
  Gpu& gpu() { return gpu_; }

  // Before the operation's ticket is posted.
  void note_submitted(const OperationPtr& operation);
  // One of this rank's whose launches have yet to get their places from the log, if there is one.
  OperationPtr first_unplaced() const;
  // Those that a stream has been ordered after, and that are not done.
  Operations unconfirmed() const;

  // Returns whether the decision was for this scheduler.
  bool apply(const Ticket& decision);
  // Fused operations that have been decided.
  void schedule(Operations group);

  // How many lanes NCCL may have among the first GPUs of the set's ranks. 0 if it has none yet.
  int lanes_of(uint32_t set) const;
  // For a request in program order. The set must have lanes, and no operation be unplaced.
  void launch_in_order(const OperationPtr& operation);
  const ProgramOrder& program_order() const { return program_order_; }
  // Rises by the same amount on ranks that submit the same tickets to the whole job, in one order.
  uint64_t ticket_order() const { return ticket_order_; }

  bool is_idle() const;

  // When no rank runs anything for the set any more. Gpu::forget() then frees its memory.
  void forget(uint32_t set);
  void on_failure();

 private:
  // By rank, 1 more than the ordinal of its GPU, or 0 for its first. Empty if all have their first.
  using DeviceMap = std::vector<uint64_t>;

  struct Item {
    Operations operations;
    std::shared_ptr<Collective> collective;
  };

  // A set's way among one GPU of each rank.
  struct Line {
    uint32_t set;
    uint64_t id;
    bool is_set_up = false;
    Circuit* circuit = nullptr;  // null if it goes through the host
    size_t lanes = 0;
    size_t most_lanes = 1;
    size_t demand = 0;              // pieces so far that were worth a lane
    std::deque<Item> waiting = {};  // the first one is why a lane is being opened
  };

  struct Continuation {
    Operations operations;  // those that nothing else would fail
    std::function<void()> resume;
  };

  GpuHooks hooks();
  bool may_have_several_gpus(uint32_t set) const;
  void locate(Operations group);
  void dispatch(Item item, const DeviceMap& devices);
  size_t demand_of(const Line& line, const Item& item) const;
  void advance(Line& line);
  void open_lane(Line& line);
  void launch(Line& line, const Item& item, uint64_t position = 0);
  void launch(Launcher::Work work, const Operations& operations);
  void continue_later(uint32_t set, uint64_t key, Continuation continuation);

  const Options& options_;
  std::mutex& mutex_;
  Health& health_;
  Timeline& timeline_;
  ProcessSets& sets_;
  Negotiator& negotiator_;
  Executor& executor_;
  Gpu gpu_;

  std::map<std::pair<uint32_t, DeviceMap>, Line> lines_;
  std::map<uint32_t, uint64_t> locate_counts_;  // by set
  std::unordered_map<uint64_t, Continuation> continuations_;
  size_t launched_ = 0;  // works that the launcher has
  ProgramOrder program_order_;
  uint64_t ticket_order_ = 0;
  uint64_t last_key_ = 0;

  Operations own_;  // submitted here; those that are over stay until the next sweep
  size_t own_at_next_sweep_ = 0;

  bool has_told_of_several_gpus_ = false;
  // Whether some rank has, by the log.
  bool host_has_several_gpus_ = false;
  bool job_has_several_gpus_ = false;
};

}  // namespace perseus
