#pragma once

#include "gpu/cpu_reduce.h"
#include "gpu/watchdog.h"

namespace perseus {

// A rank's GPU. Nothing calls CUDA until a tensor on a GPU comes, and says which one it is.
class Gpu {
 public:
  Gpu(const Topology& topology, GpuOptions options, Duration timeout, const Health& health,
      GpuHooks hooks);

  // On the caller's thread. Throws std::invalid_argument for another GPU than the first, or for a
  // stream that is capturing a graph, and GpuError if CUDA does not work.
  std::vector<Mark> mark_ready(const GpuPlace& place);

  // On any thread, for memory that was allocated after the request was made.
  Mark mark_allocation(const GpuPlace& place);

  // All ranks call this together, once, after mark_ready() and before what follows.
  void set_up(Lane& lane, int lanes, int concurrency);

  // Null if the route is CPU-Reduce.
  Launcher* launcher() { return launcher_.get(); }
  void run_through_host(Lane& lane, const Collective& collective, const std::vector<Mark>& ready);

  // All ranks call this together. Throws if NCCL has stalled with no rank to wait for.
  void examine_stall(Lane& lane);

  void notice_failure();
  // When nothing runs any more.
  void close();

 private:
  const Topology& topology_;
  const GpuOptions options_;
  const Duration timeout_;
  const Health& health_;
  const GpuHooks hooks_;

  std::mutex mutex_;
  bool closed_ = false;
  std::shared_ptr<Device> device_;
  std::unique_ptr<KernelModule> module_;
  std::list<CpuReduce> idle_stages_;
  std::unique_ptr<Launcher> launcher_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace perseus
