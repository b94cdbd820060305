#include "engine/execute.h"

#include <cstring>

namespace perseus {
namespace {

Payload payload_of(const std::vector<OperationPtr>& operations) {
  Payload payload(operations.front()->request.check_finite);
  for (const OperationPtr& operation : operations) {
    for (Segment& segment : operation->request.segments) payload.add(segment);
  }
  return payload;
}

void allreduce(const Topology& topology, Lane& lane, const std::vector<OperationPtr>& operations) {
  const Request& request = operations.front()->request;
  Reduction reduction{request.type, request.op, request.prescale};
  reduction.postscale = {request.postscale, request.average ? topology.size() : 1.0};
  reduction.identity = operations.front()->ticket.key;
  const bool can_compress =
      computes_in_float32(request.type) && request.op == ReduceOp::Sum && topology.size() > 1;
  if (can_compress) {
    reduction.compression = request.type == DType::Float32
                                ? Compression{DType::Float16, request.compression_scale}
                                : Compression{request.type, 1};
  }
  lane.allreduce(payload_of(operations), reduction,
                 can_compress ? request.compress : Compress::Nowhere);
}

void broadcast(const Topology& topology, Lane& lane, const std::vector<OperationPtr>& operations) {
  std::vector<Payload> blocks(topology.size());
  blocks.at(operations.front()->request.root) = payload_of(operations);
  lane.share(blocks);
}

void allgather(const Topology& topology, Lane& lane, const Request& request) {
  const uint64_t own_rows = request.ragged ? request.shape.at(0) : 1;
  const auto rows =
      request.ragged ? lane.gather(own_rows) : std::vector<uint64_t>(topology.size(), 1);
  std::byte* next = request.allocate(rows);
  std::vector<Segment> blocks;
  for (uint64_t count : rows) {
    blocks.push_back({nullptr, next, count * request.row_bytes});
    next += blocks.back().count;
  }
  const Segment& own = blocks[topology.rank()];
  if (own.count > 0) std::memcpy(own.out, request.segments.at(0).in, own.count);
  lane.share(std::move(blocks));
}

}  // namespace

void execute(const Topology& topology, Lane& lane, const std::vector<OperationPtr>& operations) {
  const Request& first = operations.front()->request;
  if (first.kind == Kind::Allreduce) allreduce(topology, lane, operations);
  if (first.kind == Kind::Broadcast) broadcast(topology, lane, operations);
  if (first.kind == Kind::Allgather) allgather(topology, lane, first);
}

}  // namespace perseus
