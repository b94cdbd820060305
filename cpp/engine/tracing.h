#pragma once

#include "engine/task.h"
#include "monitor/timeline.h"

// The engine's events in the timeline, with the names that Horovod gives them.
namespace perseus {

// "ALLREDUCE"
std::string activity_of(Kind kind);
// What the ranks of `topology` move for these operations: tensors, bytes and format.
JsonObject trace_args(const Operations& operations, const Topology& topology);

void trace_negotiation(Timeline& timeline, const Operation& operation);
// `traffic` is the task's own.
void trace_task(Timeline& timeline, const Task& task, const Topology& topology,
                Clock::time_point started, const Exchanger::Traffic& traffic);

}  // namespace perseus
