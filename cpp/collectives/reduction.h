#pragma once

#include <cstdint>
#include <optional>

#include "kernels/combine.h"

namespace perseus {

// How sums of floats travel: cast to the 16 bits of `wire`, and multiplied by `scale` against
// underflow, or else in a BlockFormat.
struct Compression {
  DType wire;
  double scale;
  int block_bits = 0;
};

// What an allreduce computes over one group of ranks.
struct Reduction {
  DType type;
  ReduceOp op = ReduceOp::Sum;
  double prescale = 1;
  Scale postscale = {};
  std::optional<Compression> compression = {};
  uint64_t identity = 0;          // the same on all ranks and in every step; keys the Backoff
  bool has_short_pieces = false;  // see Pipeline::step_for()
  bool is_native = false;         // NCCL may use its own arithmetic: ncclAvg, and sums in 16 bits

  int block_bits() const { return compression ? compression->block_bits : 0; }
  // Whether the tensors' own type does.
  bool shrinks() const {
    return compression && (block_bits() ? block_bits() : 16) < static_cast<int>(8 * size_of(type));
  }
};

}  // namespace perseus
