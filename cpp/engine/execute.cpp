#include "engine/execute.h"

#include <cstring>

namespace perseus {

Collective collective_of(const Topology& topology, const Operations& operations) {
  const Request& request = operations.front()->request;
  Collective collective{request.kind, Payload(request.check_finite)};
  if (request.kind == Kind::Allgather) return collective;
  for (const OperationPtr& operation : operations) {
    for (Segment& segment : operation->request.segments) collective.payload.add(segment);
  }
  collective.root = request.root;
  if (request.kind != Kind::Allreduce) return collective;

  Reduction& reduction = collective.reduction = {request.type, request.op, request.prescale};
  reduction.postscale = {request.postscale, request.average ? topology.size() : 1.0};
  reduction.identity = operations.front()->ticket.key;
  if (computes_in_float32(request.type) && request.op == ReduceOp::Sum && topology.size() > 1) {
    collective.compress = request.compress;
    reduction.compression = request.type == DType::Float32
                                ? Compression{DType::Float16, request.compression_scale}
                                : Compression{request.type, 1};
  }
  return collective;
}

void allocate_gathered(Collective& allgather, const Topology& topology, Lane& lane,
                       const Request& request) {
  const uint64_t own_rows = request.ragged ? request.shape.at(0) : 1;
  const auto rows =
      request.ragged ? lane.gather(own_rows) : std::vector<uint64_t>(topology.size(), 1);
  std::byte* next = request.allocate(rows);
  for (uint64_t count : rows) {
    allgather.blocks.push_back({nullptr, next, count * request.row_bytes});
    next += allgather.blocks.back().count;
  }
  allgather.own = request.segments.at(0).in;
}

void execute(const Topology& topology, Lane& lane, const Operations& operations) {
  Collective collective = collective_of(topology, operations);
  if (collective.kind == Kind::Allreduce) {
    lane.allreduce(collective.payload, collective.reduction, collective.compress);
  } else if (collective.kind == Kind::Broadcast) {
    std::vector<Payload> blocks(topology.size());
    blocks.at(collective.root) = std::move(collective.payload);
    lane.share(blocks);
  } else {
    allocate_gathered(collective, topology, lane, operations.front()->request);
    const Segment& own = collective.blocks[topology.rank()];
    if (own.count > 0) std::memcpy(own.out, collective.own, own.count);
    lane.share(std::move(collective.blocks));
  }
}

}  // namespace perseus
