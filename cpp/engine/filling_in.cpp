#include "engine/filling_in.h"

#include <algorithm>
#include <numeric>

#include "support/serial.h"

namespace perseus {
namespace {

bool can_do_without_a_rank(const Request& request) {
  if (!request.refusal.empty() || request.closes_set) return false;
  if (request.is_group && !request.members.empty()) {
    return std::all_of(request.members.begin(), request.members.end(), can_do_without_a_rank);
  }
  // Of the neutral values only zero stays neutral when it is scaled.
  if (request.op != ReduceOp::Sum && request.prescale != 1) return false;
  return request.kind == Kind::Allreduce || request.kind == Kind::Barrier || request.skips_joined;
}

template <typename R, typename Visit>
void for_each_number(R& r, Visit visit) {
  const auto each = [&](auto&... fields) { (visit(fields), ...); };
  each(r.kind, r.is_group, r.type, r.op, r.average, r.adasum, r.prescale, r.postscale, r.compress,
       r.compressed_type, r.compression_scale, r.check_finite, r.block_bits, r.lanes,
       r.has_short_pieces, r.is_native, r.is_gradient, r.row_bytes, r.skips_joined);
}

void write_outline(const Request& request, Writer& out) {
  for_each_number(request, [&](auto field) { out.number(field); });
  out.text(request.type_name);
  out.number(request.gpu.has_value());
  out.number(request.shape.size());
  for (int64_t length : request.shape) out.number(length);
  out.number(request.segments.size());
  for (const Segment& segment : request.segments) {
    out.number(segment.count);
    out.number(segment.noise);  // it rounds the others' sum of its slice
  }
  out.number(request.members.size());
  for (const Request& member : request.members) write_outline(member, out);
}

using Fillers = std::vector<Filler>;

void give_memory(Request& request, bool on_gpu, const FillerSource& source, Fillers& kept) {
  size_t count = 0;
  for (const Segment& segment : request.segments) count += segment.count;
  const Filler& filler = kept.emplace_back(source(request.type, request.op, count, on_gpu));
  request.gpu = filler.gpu;
  std::byte* next = filler.memory.get();
  for (Segment& segment : request.segments) {
    segment.in = segment.out = next;
    next += segment.count * size_of(request.type);
  }
  if (request.kind != Kind::Allgather) return;
  request.shape.at(0) = 0;
  request.allocate = [source, on_gpu, row_bytes = request.row_bytes,
                      output = Filler()](const std::vector<uint64_t>& rows) mutable {
    const size_t bytes = std::accumulate(rows.begin(), rows.end(), size_t{0}) * row_bytes;
    output = source(DType::UInt8, ReduceOp::Sum, bytes, on_gpu);
    return output.memory.get();
  };
}

void read_outline(Reader& in, Request& request, const FillerSource& source, Fillers& kept) {
  for_each_number(request,
                  [&](auto& field) { field = in.number<std::decay_t<decltype(field)>>(); });
  request.type_name = in.text();
  const bool on_gpu = in.number<bool>();
  request.shape.resize(in.number<size_t>());
  for (int64_t& length : request.shape) length = in.number<int64_t>();
  request.segments.resize(in.number<size_t>());
  for (Segment& segment : request.segments) {
    segment.count = in.number<size_t>();
    segment.noise = in.number<block::Noise>();
  }
  if (!request.segments.empty()) give_memory(request, on_gpu, source, kept);
  request.members.resize(in.number<size_t>());
  for (Request& member : request.members) read_outline(in, member, source, kept);
}

}  // namespace

std::string outline_of(const Request& request) {
  Writer out;
  if (can_do_without_a_rank(request)) write_outline(request, out);
  return out.bytes();
}

void fill_in(Operation& answer, const std::string& outline, const FillerSource& source) {
  Reader in(outline);
  read_outline(in, answer.request, source, answer.fillers);
}

}  // namespace perseus
