#pragma once

#include <functional>
#include <string>

#include "gpu/nccl.h"
#include "support/bell.h"
#include "support/failure.h"

namespace perseus {

// PERSEUS_GPU_TRANSPORT.
enum class GpuTransport : uint8_t { Automatic, Nccl, Cpu };

// How tensors travel among some GPUs, one for each rank. All ranks come to the same one.
struct GpuRoute {
  enum Way { kAlone, kNccl, kCpuReduce };

  Way way;
  std::string words;  // "NCCL 2.28.9", or why not
  bool two_level = false;
  bool orders_launches = false;  // NCCL starts collectives in the order of their launches
  bool two_networks = false;
  bool sends_blocks = false;
  int lanes = 1;  // at most
  bool is_short_of_shared_memory = false;

  bool casts_between_levels() const { return two_level && !sends_blocks; }
};

// NCCL_LAUNCH_ORDER_IMPLICIT, which holds for the whole process from its first communicator on.
enum class LaunchOrder : uint8_t { Unavailable, Available, InForce };

struct NcclEnvironment {
  nccl::Search search;
  LaunchOrder order = LaunchOrder::Unavailable;
  uint64_t free_shared_memory = UINT64_MAX;  // in /dev/shm
};

struct GpuOptions {
  // Equal on all ranks.
  GpuTransport transport = GpuTransport::Automatic;
  bool two_level = false;     // for NCCL, which knows the topology and seldom needs it
  bool two_networks = false;  // the last lane takes TCP, and the others RDMA
  bool sends_blocks = false;  // between hosts, so a lane connects for NCCL's send and receive
  bool fits_lanes = false;    // their number is only a limit: the user has not chosen it

  // The lanes share the budget. A task that is larger than a buffer goes in pieces.
  size_t buffer_budget = 256 << 20;
  size_t largest_buffer = 64 << 20;
  size_t parts_in_flight = 1 << 15;  // how many tensors the host can be ahead of a lane
  size_t chunk_bytes = 4 << 20;      // of CPU-Reduce

  Duration abort_limit = std::chrono::seconds(60);  // then the process is ended

  // Called while GPUs are set up, on any thread.
  std::function<NcclEnvironment()> prepare_nccl = [] { return NcclEnvironment{}; };
  std::function<void(bool orders_launches)> before_connecting = [](bool) {};
  std::function<void(const GpuRoute&)> announce = [](const GpuRoute&) {};

  // The job has failed, and a caller's stream is about to go on with what a collective has left.
  // It is called with the engine's lock held.
  std::function<void(const Failure&)> interrupt = [](const Failure&) {};
};

}  // namespace perseus
