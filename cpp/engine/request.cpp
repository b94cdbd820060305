#include "engine/request.h"

#include <map>
#include <numeric>
#include <set>
#include <sstream>

#include "support/hash.h"

namespace perseus {
namespace {

constexpr uint64_t kSignatureSeed = 3;

bool first_dimension_is_free(const Request& request) {
  return request.sizes_output_late() && request.ragged;
}

std::string operation_in_words(const Request& r) {
  constexpr const char* kOps[] = {"Sum", "Min", "Max", "Product"};
  constexpr const char* kAdasums[] = {"", "Adasum", "Adasum of hosts"};
  if (r.kind == Kind::Allgather && !r.ragged) return "allgather (stacked)";
  if (r.kind != Kind::Allreduce && r.kind != Kind::ReduceScatter) return name_of(r.kind);
  const char* const op = r.adasum != Adasum::No ? kAdasums[static_cast<int>(r.adasum)]
                         : r.average            ? "Average"
                                                : kOps[static_cast<int>(r.op)];
  return name_of(r.kind) + " (" + op + ")";
}

std::string number(double value) {
  std::ostringstream text;
  text.precision(17);
  text << value;
  return text.str();
}

}  // namespace

std::string name_of(Kind kind) {
  constexpr const char* kNames[] = {"allreduce", "allgather",     "broadcast", "barrier",
                                    "alltoall",  "reducescatter", "join"};
  return kNames[static_cast<int>(kind)];
}

std::string shape_text(const std::vector<int64_t>& shape, bool first_is_free) {
  std::string text = "[";
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i > 0) text += ", ";
    text += i == 0 && first_is_free ? "*" : std::to_string(shape[i]);
  }
  return text + "]";
}

std::vector<GpuPlace> places_of(const Request& request) {
  if (request.gpu) return {*request.gpu};
  std::map<int, std::set<uintptr_t>> streams;
  for (const Request& member : request.members) {
    if (!member.gpu) continue;
    streams[member.gpu->device].insert(member.gpu->streams.begin(), member.gpu->streams.end());
  }
  std::vector<GpuPlace> places;
  for (const auto& [device, all] : streams) places.push_back({device, {all.begin(), all.end()}});
  return places;
}

size_t bytes_of(const Request& r) {
  size_t count = 0;
  for (const Request& member : r.members) count += bytes_of(member);
  if (r.is_group || !r.refusal.empty()) return count;
  if (r.kind == Kind::Alltoall) return std::reduce(r.splits.begin(), r.splits.end()) * r.row_bytes;
  if (r.kind == Kind::Allgather) return (r.ragged ? r.shape.at(0) : 1) * r.row_bytes;
  for (const Segment& segment : r.segments) count += segment.count;
  return count * size_of(r.type);
}

const char* role_of(const Request& request) {
  return request.is_vote ? "vote" : request.is_gradient ? "gradients" : "collective";
}

uint64_t signature_of(const Request& r) {
  Hash hash(kSignatureSeed);
  hash.add(r.kind).add(r.type_name).add(r.type).add(r.op).add(r.average).add(r.adasum);
  hash.add(r.prescale).add(r.postscale).add(r.compress).add(r.compression_scale);
  hash.add(r.compressed_type)
      .add(r.block_bits)
      .add(r.lanes)
      .add(r.has_short_pieces)
      .add(r.is_native);
  hash.add(r.follows.digest).add(r.has_output);
  hash.add(r.root).add(r.ragged).add(r.row_bytes).add(r.is_gradient).add(r.check_finite);
  hash.add(r.closes_set)
      .add(r.skips_joined)
      .add(r.is_group)
      .add(r.gpu.has_value())
      .add(r.shape.size());
  for (size_t i = first_dimension_is_free(r); i < r.shape.size(); ++i) hash.add(r.shape[i]);
  if (!r.sizes_output_late()) {
    for (const Segment& segment : r.segments) hash.add(segment.count);
  }
  for (const Request& member : r.members) hash.add(signature_of(member));
  return hash.value();
}

Description::Description(const Request& r) {
  fields[kRefusal] = r.refusal;
  if (!r.refusal.empty()) return;
  if (r.is_group) {
    fields[kOperation] = "grouped " + name_of(r.kind) + " of " + std::to_string(r.members.size()) +
                         (r.members.size() == 1 ? " tensor" : " tensors");
    return;
  }
  fields[kOperation] = operation_in_words(r);
  if (r.kind == Kind::Barrier || r.kind == Kind::Join) return;
  fields[kType] = "of " + r.type_name;
  fields[kShape] = shape_text(r.shape, first_dimension_is_free(r));
  if (r.gpu) fields[kPlace] = "on a GPU";
  if (r.kind == Kind::Broadcast) fields[kRoot] = "from root " + std::to_string(r.root);
  if (r.prescale != 1 || r.postscale != 1) {
    fields[kScale] =
        "with prescale " + number(r.prescale) + " and postscale " + number(r.postscale);
  }
  constexpr const char* kWires[] = {"", "compressed between hosts", "compressed"};
  fields[kWire] = kWires[static_cast<int>(r.compress)];
  if (r.block_bits) {
    fields[kWire] += " (blocks of " + std::to_string(r.block_bits) + " bits)";
  } else if (r.compress != Compress::Nowhere && r.compressed_type == DType::BFloat16) {
    fields[kWire] += " (BF16)";
  }
}

std::string fine_print(const Request& r) {
  std::string text;
  if (r.is_gradient) text += "; a gradient";
  if (r.check_finite) text += "; checked for NaN";
  if (r.lanes != kAllLanes) text += "; lanes: " + std::to_string(r.lanes);
  if (r.has_short_pieces) text += "; in short pieces";
  if (r.is_native) text += "; in NCCL's own arithmetic";
  if (r.follows.count > 0)
    text += "; after bucket " + std::to_string(r.follows.count) + " of a fixed order";
  if (r.compression_scale != 1) text += "; compression scale " + number(r.compression_scale);
  if (r.closes_set != 0) text += "; removes process set " + std::to_string(r.closes_set);
  if (r.skips_joined) text += "; without ranks that have joined";
  if (!r.sizes_output_late() && r.segments.size() > 1) {
    std::vector<int64_t> counts;
    for (const Segment& segment : r.segments) counts.push_back(static_cast<int64_t>(segment.count));
    text += "; in parts of " + shape_text(counts);
  }
  return text;
}

std::string Description::text() const {
  std::string text;
  for (const std::string& field : fields) {
    if (!field.empty()) text += (text.empty() ? "" : " ") + field;
  }
  return text;
}

}  // namespace perseus
