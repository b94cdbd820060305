#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "control/links.h"
#include "gpu/options.h"
#include "monitor/stack.h"
#include "support/bell.h"
#include "support/mapping.h"
#include "support/topology.h"
#include "transport/transport.h"

namespace perseus {

struct Options {
  // Equal on all ranks.
  int lanes = 4;
  bool two_level = true;
  size_t fusion_bytes = 16 << 20;
  Duration timeout = std::chrono::seconds(60);

  // The cores that the ranks of this host have among them. Ranks may differ in it.
  int cores = 1;

  GpuOptions gpu = {};

  // Equal on all ranks too. An operation that has waited this long for a rank that is busy is
  // reported, or ends the job.
  bool reports_stalls = true;
  Duration stall_warning = std::chrono::seconds(60);
  Duration stall_limit = Duration::max();

  // Equal on all ranks. Unless 0, what an allreduce sends at a time, in place of the usual.
  size_t piece_bytes = 0;

  bool callers_may_transfer = true;  // between hosts, on their own threads

  std::string status_socket = {};  // its abstract name; see StatusServer
  StackSource stacks = [] { return std::vector<Stack>(); };
};

// How a rank reaches the others, once they have found each other. The engine duplicates the
// descriptors.
struct Wiring {
  std::shared_ptr<Mapping> memory;  // the host's, of MemoryLayout::shared_bytes
  int wake_fd;                      // the host's eventfd, non-blocking
  LinkWiring links;
  std::shared_ptr<Network> network;  // null on a single host
};

// Where things are in a host's memory file: the board, the job's lanes, and a lane for each process
// set. Also how large a transport's buffer is.
struct MemoryLayout {
  MemoryLayout(const Topology& topology, const Options& options);

  size_t offset_of_lane(int lane) const { return board_bytes + lane * lane_bytes; }
  size_t offset_of_set(uint32_t id) const { return shared_bytes + (id - 1) * lane_bytes; }

  size_t slot_bytes;  // what this rank would choose
  size_t board_bytes;
  size_t lane_bytes;
  size_t shared_bytes;  // of the board and the job's lanes
  size_t transport_bytes;
};

// How a rank's threads share the work, and how they wait.
struct ThreadPolicy {
  ThreadPolicy(const Topology& topology, const Options& options);

  bool is_on_one_host;
  bool callers_may_transfer;
  int concurrency;           // tasks that run at once
  Duration spin;             // before a waiting thread sleeps
  Duration spin_of_callers;  // the same, for one who will run the operation
  Duration linger;           // how long a worker lets operations gather before it cuts a batch
};

}  // namespace perseus
