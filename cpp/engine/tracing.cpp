#include "engine/tracing.h"

namespace perseus {
namespace {

std::string tensor_of(const Operation& operation) {
  const Request& request = operation.request;
  return name_of(request.kind) + "." +
         (request.name.empty() ? "noname." + std::to_string(operation.unnamed_index)
                               : request.name);
}

}  // namespace

std::string activity_of(Kind kind) {
  std::string name = name_of(kind);
  for (char& letter : name) letter += 'A' - 'a';
  return name;
}

std::vector<std::string> tensors_of(const Operations& operations) {
  std::vector<std::string> tensors;
  for (const OperationPtr& operation : operations) tensors.push_back(tensor_of(*operation));
  return tensors;
}

void trace_negotiation(Timeline& timeline, const Operation& operation) {
  if (operation.is_answer || !operation.request.refusal.empty()) return;  // it has no caller
  timeline.wait("NEGOTIATE_" + activity_of(operation.request.kind), operation.submitted_at,
                tensor_of(operation));
}

void trace_task(Timeline& timeline, const Task& task, const Topology& topology,
                Clock::time_point started) {
  if (task.operations.empty()) return;
  timeline.span(
      task.set == 0 ? "lane " + std::to_string(task.lane) : "lane of " + topology.list_all(),
      activity_of(task.operations.front()->request.kind), started, tensors_of(task.operations));
}

}  // namespace perseus
