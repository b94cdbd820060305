#pragma once

#include "monitor/stack.h"
#include "support/topology.h"

// What `perseus status` is told, as lines of JSON. Times are in microseconds.
namespace perseus {

// Each rank's number and host.
std::string job_line(const Topology& topology);
// How this process is doing. `stacks` may be empty.
std::string rank_line(const Topology& topology, const StackSource& stacks);

}  // namespace perseus
