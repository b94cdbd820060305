#pragma once

#include <vector>

#include "engine/operation.h"

namespace perseus {

// What fused operations ask for. It is incomplete if the output is still to be allocated.
Collective collective_of(const Topology& topology, const Operations& operations);

// Allocates the output of an allgather or an alltoall, for so many rows from each rank.
void place_output(Collective& collective, const Request& request,
                  const std::vector<uint64_t>& rows);

// The same, once the ranks have told each other their rows. All of them call this together.
void allocate_output(Collective& collective, Lane& lane, const Request& request);

// Runs fused operations on host memory.
// Returns null, as Task::run does for success: a fault is thrown, and ends the job.
std::exception_ptr execute(Lane& lane, const Operations& operations);

}  // namespace perseus
