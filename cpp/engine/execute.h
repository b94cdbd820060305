#pragma once

#include <vector>

#include "engine/operation.h"

namespace perseus {

// What fused operations ask for. An allgather is incomplete until its output has been allocated.
Collective collective_of(const Topology& topology, const Operations& operations);

// All ranks call this together, and learn each other's rows.
void allocate_gathered(Collective& allgather, const Topology& topology, Lane& lane,
                       const Request& request);

// Runs fused operations on host memory.
void execute(const Topology& topology, Lane& lane, const Operations& operations);

}  // namespace perseus
