#pragma once

#include <optional>

#include "collectives/reduction.h"
#include "gpu/kernel_abi.h"

namespace perseus {

// What a tensor's elements become in a buffer that NCCL reduces.
struct Wire {
  DType type = DType::UInt8;
  std::optional<kernels::Encoding> encoding = {};

  // Gives the results that the host gives, up to the order of the additions, unless it is narrow.
  static Wire uncompressed(const Reduction& reduction);
  // Whether 16-bit floats stay so, though NCCL then rounds at each hop.
  static bool is_narrow(const Reduction& reduction);

  // Neither converted nor scaled.
  bool is_verbatim() const { return !encoding && !is_float(type); }
  size_t numbers() const { return encoding == kernels::Encoding::Halves ? 2 : 1; }
  size_t width() const { return numbers() * size_of(type); }
};

}  // namespace perseus
