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

JsonObject trace_args(const Operations& operations, const Topology& topology) {
  std::vector<std::string> tensors;
  size_t bytes = 0;
  for (const OperationPtr& operation : operations) {
    tensors.push_back(tensor_of(*operation));
    bytes += bytes_of(operation->request);
  }
  JsonObject args;
  args.add("tensors", tensors).add("bytes", bytes);
  const Request& first = operations.front()->request;
  args.add("type", first.type_name).add("role", role_of(first));
  const bool spans_hosts = topology.host_count() > 1;
  if (first.block_bits ? spans_hosts && first.compress != Compress::Nowhere
                       : first.compress == Compress::Everywhere ||
                             (spans_hosts && first.compress == Compress::BetweenHosts)) {
    args.add("wire", first.block_bits ? "blocks of " + std::to_string(first.block_bits) + " bits"
                     : first.compressed_type == DType::BFloat16 ? "bfloat16"
                                                                : "float16");
  }
  // They are the same on all ranks, and would be most of the file.
  if (topology.rank() == 0 && !first.parameters.empty()) args.add("parameters", first.parameters);
  return args;
}

void trace_negotiation(Timeline& timeline, const Operation& operation) {
  if (operation.is_answer || !operation.request.refusal.empty()) return;  // it has no caller
  timeline.interval("agreement", "NEGOTIATE_" + activity_of(operation.request.kind),
                    operation.submitted_at, JsonObject().add("tensor", tensor_of(operation)));
}

void trace_task(Timeline& timeline, const Task& task, const Topology& topology,
                Clock::time_point started, const Exchanger::Traffic& traffic) {
  if (task.operations.empty()) return;
  timeline.span(
      task.set == 0 ? "lane " + std::to_string(task.lane) : "lane of " + topology.list_all(),
      activity_of(task.operations.front()->request.kind), started,
      trace_args(task.operations, topology)
          .add("bytes_sent", traffic.bytes_sent)
          .add("network_us", traffic.waited));
}

}  // namespace perseus
