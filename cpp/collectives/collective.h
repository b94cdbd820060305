#pragma once

#include <vector>

#include "collectives/payload.h"
#include "collectives/reduction.h"

namespace perseus {

enum class Kind : uint8_t { Allreduce, Allgather, Broadcast, Barrier };

// Where gradients travel in 16 bits. The last is the second for host memory, and the third for
// NCCL.
enum class Compress : uint8_t { Nowhere, BetweenHosts, Everywhere, OutsideSharedMemory };

// What some fused operations come to, wherever their memory is.
struct Collective {
  Kind kind;
  Payload payload;  // not for an allgather

  Reduction reduction{DType::UInt8};
  Compress compress = Compress::Nowhere;  // the hops that `reduction.compression` applies to

  int root = 0;

  // An allgather copies each rank's `own` into its block. The blocks follow each other.
  const std::byte* own = nullptr;
  std::vector<Segment> blocks = {};
};

}  // namespace perseus
