#pragma once

#include <limits>
#include <vector>

#include "collectives/payload.h"
#include "collectives/reduction.h"

namespace perseus {

enum class Kind : uint8_t {
  Allreduce,
  Allgather,
  Broadcast,
  Barrier,
  Alltoall,
  ReduceScatter,
  Join
};

// Where gradients travel in fewer bits. Blocks are only ever used between hosts.
enum class Compress : uint8_t { Nowhere, BetweenHosts, Everywhere };

constexpr int kAllLanes = std::numeric_limits<int>::max();

// What some fused operations come to, wherever their memory is.
struct Collective {
  Kind kind;
  Payload payload;  // of an allreduce or a broadcast

  Reduction reduction{DType::UInt8};
  Compress compress = Compress::Nowhere;  // the hops that `reduction.compression` applies to

  int lanes = kAllLanes;
  int root = 0;

  // By rank. An allgather copies each rank's `own` into its block; the blocks follow each other.
  // An alltoall fills them with what each rank `sends` to this one. A reduce-scatter reduces the
  // ranks' inputs of block i into the output on rank i.
  std::vector<Segment> blocks = {};
  const std::byte* own = nullptr;
  std::vector<Segment> sends = {};
  size_t longest_send = 0;  // of any rank
};

}  // namespace perseus
