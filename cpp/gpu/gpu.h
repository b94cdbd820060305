#pragma once

#include "gpu/cpu_reduce.h"
#include "gpu/watchdog.h"

namespace perseus {

// A rank's GPUs. Nothing calls CUDA until a tensor on a GPU comes, and says which one it is.
class Gpu {
 public:
  // `concurrency` is how many tasks the host runs at once.
  Gpu(GpuOptions options, Duration timeout, int concurrency, const Health& health,
      Timeline& timeline, GpuHooks hooks);

  // These take streams of the calling thread, and throw GpuError if CUDA does not work.
  // Marking throws std::invalid_argument for a stream that is capturing a graph.
  std::vector<Mark> mark(const GpuPlace& place);
  std::vector<Mark> mark_all(const std::vector<GpuPlace>& places);
  void make_wait(const GpuPlace& place, const std::vector<Mark>& marks);
  // Just before that, for a collective that the launcher has.
  void meter_wait(const GpuPlace& place, std::function<bool()> is_over,
                  std::function<Meter::Wait::Subject()> describe);
  bool is_capturing(const GpuPlace& place);

  // The first one that was used.
  std::optional<int> home();

  // On any thread, for memory that was allocated after the request was made.
  Mark mark_allocation(const GpuPlace& place);

  // All ranks of a process set call this together, each with a GPU that it has used. Returns their
  // circuit, which has one lane so far, or null if their work goes through the host.
  Circuit* set_up(Lane& lane, int ordinal, uint32_t set, uint64_t id, int most_lanes);
  // They also call this together. Returns false if a rank cannot spare the memory.
  bool add_lane(Lane& lane, Circuit& circuit);
  // When no rank runs anything for the set any more.
  void forget(uint32_t set);

  Launcher& launcher() { return *launcher_; }
  void run_through_host(Lane& lane, int ordinal, const Collective& collective,
                        const std::vector<Mark>& ready);

  // All ranks call this together, with the last position that they have given to the launcher.
  // Returns a failure if NCCL has stalled with no rank to wait for.
  std::optional<Failure> examine_stall(Lane& lane, uint64_t position);

  void notice_failure();
  // When nothing runs any more.
  void close();

 private:
  // What all circuits on one GPU share.
  struct Resources {
    std::shared_ptr<Device> device;
    std::unique_ptr<KernelModule> module = {};
    Mark last_collective = {};
    bool has_stages = false;
    std::list<CpuReduce> idle_stages = {};
  };

  std::shared_ptr<Device> open(int ordinal);
  Resources& resources_of(int ordinal);
  void prepare(Resources& resources, const GpuRoute& route);
  void open_lane(Lane& lane, Circuit& circuit);

  const GpuOptions options_;
  const Duration timeout_;
  const int concurrency_;
  const Health& health_;
  Timeline& timeline_;
  const GpuHooks hooks_;

  std::mutex preparing_;  // two process sets may be set up at once

  std::mutex mutex_;
  bool closed_ = false;
  bool has_announced_ = false;
  std::optional<int> home_;
  std::map<int, Resources> resources_;
  std::unique_ptr<Launcher> launcher_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace perseus
