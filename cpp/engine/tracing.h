#pragma once

#include "engine/task.h"
#include "support/timeline.h"

// The engine's events in the timeline, with the names that Horovod gives them.
namespace perseus {

// "ALLREDUCE"
std::string activity_of(Kind kind);
// "allreduce.loss"
std::vector<std::string> tensors_of(const Operations& operations);

void trace_negotiation(Timeline& timeline, const Operation& operation);
void trace_task(Timeline& timeline, const Task& task, const Topology& topology,
                Clock::time_point started);

}  // namespace perseus
