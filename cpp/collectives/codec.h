#pragma once

#include "collectives/payload.h"
#include "collectives/reduction.h"
#include "kernels/blocks.h"

namespace perseus {

// The three passes of a reduction: tensor to wire, wires to result, result to tensor.
struct Codec {
  Recipe pack;
  Recipe reduce;
  Recipe unpack;
  bool may_overflow = false;  // a result that is not finite may then be the wire format's fault
  // If so, the recipes give only the tensors' type and the scales, and a payload is in blocks.
  std::optional<BlockFormat> blocks = {};

  static Codec exact(const Reduction& reduction);
  static Codec compressed(const Reduction& reduction);
  // A reduce-scatter has no second attempt, and so no format that may overflow.
  static Codec safe(const Reduction& reduction);

  size_t wire_size() const { return size_of(pack.to); }  // unless it has blocks
  size_t bytes_for(size_t count) const {
    return blocks ? blocks->bytes_for(count) : count * wire_size();
  }
  // A cut of the wire's values must be at a multiple of this.
  size_t grain() const { return blocks ? block::kValues : 1; }

  // Each buffer holds `range` of the payload. The sources are by member, and may be moved along.
  void encode(const Payload& payload, Range range, int member, std::byte* buffer) const;
  // Into a buffer, which may be a source. Returns false if that has overflowed.
  bool fold(const Payload& payload, Range range, const std::byte** sources, int members,
            std::byte* buffer) const;
  void decode(const Payload& payload, Range range, const std::byte* buffer) const;
  // The last two in one, with one rounding less.
  void fold_into_outputs(const Payload& payload, Range range, const std::byte** sources,
                         int members) const;
};

}  // namespace perseus
