#include "engine/execute.h"

#include <cstring>

namespace perseus {
namespace {

std::vector<uint64_t> rows_to_gather(Lane& lane, const Request& request) {
  if (!request.ragged) return std::vector<uint64_t>(lane.topology().size(), 1);
  return lane.gather(static_cast<uint64_t>(request.shape.at(0)));
}

std::vector<uint64_t> plan_sends(Collective& alltoall, Lane& lane, const Request& request) {
  const std::byte* next = request.segments.at(0).in;
  for (uint64_t count : request.splits) {
    alltoall.sends.push_back({next, nullptr, count * request.row_bytes});
    next += alltoall.sends.back().count;
  }
  // A rank tells each other one of its rows for that one, and of its most for any.
  using Note = std::array<uint64_t, 2>;
  const uint64_t most = *std::max_element(request.splits.begin(), request.splits.end());
  std::vector<Note> told, heard(request.splits.size());
  for (uint64_t count : request.splits) told.push_back({count, most});
  const auto segments_of = [](std::vector<Note>& notes) {
    std::vector<Segment> segments;
    for (Note& note : notes) {
      auto* const bytes = reinterpret_cast<std::byte*>(&note);
      segments.push_back({bytes, bytes, sizeof note});
    }
    return segments;
  };
  lane.alltoall(segments_of(told), segments_of(heard), sizeof(Note));
  std::vector<uint64_t> rows;
  for (const auto& [own, longest] : heard) {
    rows.push_back(own);
    alltoall.longest_send = std::max<size_t>(alltoall.longest_send, longest * request.row_bytes);
  }
  return rows;
}

}  // namespace

Collective collective_of(const Topology& topology, const Operations& operations) {
  const Request& request = operations.front()->request;
  Collective collective{request.kind, Payload(request.check_finite)};
  if (request.sizes_output_late()) return collective;
  if (request.kind == Kind::ReduceScatter) {
    collective.blocks = request.segments;
  } else {
    for (const OperationPtr& operation : operations) {
      for (Segment& segment : operation->request.segments) collective.payload.add(segment);
    }
  }
  if (request.kind == Kind::Broadcast) {
    collective.root = topology.from_job_rank(request.root);
    return collective;
  }

  Reduction& reduction = collective.reduction = {request.type, request.op, request.prescale};
  reduction.postscale = {request.postscale, request.average ? topology.size() : 1.0};
  reduction.identity = operations.front()->ticket.key;
  reduction.has_short_pieces = request.has_short_pieces;
  reduction.is_native = request.is_native;
  collective.lanes = request.lanes;
  if (computes_in_float32(request.type) && request.op == ReduceOp::Sum && topology.size() > 1) {
    collective.compress = request.compress;
    reduction.compression = request.type == DType::Float32
                                ? Compression{request.compressed_type, request.compression_scale}
                                : Compression{request.type, 1};
    if (request.compress != Compress::Nowhere)
      reduction.compression->block_bits = request.block_bits;
  }
  return collective;
}

void place_output(Collective& collective, const Request& request,
                  const std::vector<uint64_t>& rows) {
  collective.own = request.segments.at(0).in;
  std::byte* next = request.allocate(rows);
  for (uint64_t count : rows) {
    collective.blocks.push_back({nullptr, next, count * request.row_bytes});
    next += collective.blocks.back().count;
  }
}

void allocate_output(Collective& collective, Lane& lane, const Request& request) {
  place_output(collective, request,
               request.kind == Kind::Alltoall ? plan_sends(collective, lane, request)
                                              : rows_to_gather(lane, request));
}

std::exception_ptr execute(Lane& lane, const Operations& operations) {
  const Topology& topology = lane.topology();
  const Request& request = operations.front()->request;
  Collective collective = collective_of(topology, operations);
  if (request.sizes_output_late()) allocate_output(collective, lane, request);
  if (request.adasum != Adasum::No) {
    adasum(lane, collective.payload, collective.reduction, request.adasum);
  } else if (collective.kind == Kind::Allreduce) {
    lane.allreduce(collective.payload, collective.reduction, collective.compress);
  } else if (collective.kind == Kind::Broadcast) {
    std::vector<Payload> blocks(topology.size());
    blocks.at(collective.root) = std::move(collective.payload);
    lane.share(blocks);
  } else if (collective.kind == Kind::ReduceScatter) {
    lane.reduce_scatter(collective.blocks, collective.reduction);
  } else if (collective.kind == Kind::Alltoall) {
    lane.alltoall(collective.sends, collective.blocks, collective.longest_send);
  } else {
    const Segment& own = collective.blocks[topology.rank()];
    if (own.count > 0 && own.out != collective.own) std::memcpy(own.out, collective.own, own.count);
    lane.share(std::move(collective.blocks));
  }
  return nullptr;
}

}  // namespace perseus
