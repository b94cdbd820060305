#include "engine/fusion.h"

#include <map>
#include <tuple>

namespace perseus {
namespace {

auto fusion_class(const Request& r) {
  return std::make_tuple(r.set, r.kind, r.type, r.op, r.average, r.adasum, r.prescale, r.postscale,
                         r.compress, r.compressed_type, r.compression_scale, r.check_finite,
                         r.block_bits, r.lanes, r.has_short_pieces, r.is_native, r.root,
                         r.gpu.has_value());
}

}  // namespace

std::vector<std::vector<OperationPtr>> fuse(std::vector<OperationPtr> batch, size_t limit) {
  struct Open {
    size_t group;
    size_t bytes;
  };
  std::vector<std::vector<OperationPtr>> groups;
  std::map<decltype(fusion_class(Request{})), Open> open;
  for (OperationPtr& operation : batch) {
    const Request& request = operation->request;
    size_t group = groups.size();
    const bool can_fuse = request.kind == Kind::Allreduce || request.kind == Kind::Broadcast;
    if (batch.size() > 1 && can_fuse && !request.is_gradient) {
      const size_t bytes = bytes_of(request);
      Open& current = open.try_emplace(fusion_class(request), Open{group, 0}).first->second;
      if (current.bytes + bytes > limit) current = {group, 0};
      current.bytes += bytes;
      group = current.group;
    }
    if (group == groups.size()) groups.emplace_back();
    groups[group].push_back(std::move(operation));
  }
  return groups;
}

}  // namespace perseus
