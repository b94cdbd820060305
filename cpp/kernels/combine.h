#pragma once

#include <cstddef>

#include "kernels/dtype.h"

namespace perseus {

// x * factor / divisor. The division stays apart so that the mean of equal values is exact.
struct Scale {
  double factor = 1;
  double divisor = 1;

  bool is_identity() const { return factor == 1 && divisor == 1; }
};

// Valid pairs of types: any two of Float16, BFloat16 and Float32; a type and itself; an integer
// type and Int128.
struct Recipe {
  DType from;
  DType to;
  Scale scale = {};
  ReduceOp op = ReduceOp::Sum;
};

// How results are stored. It has no effect on their bits.
struct Stores {
  std::byte* copy = nullptr;  // gets them too, and may be one of the sources as `out` may
  // For much memory that is in no cache and will not be read soon: this saves reading it first.
  bool bypass_caches = false;
};

// The one host kernel. In a single pass it folds the sources in their order, scales, casts and
// stores; with one source it packs or unpacks. 16-bit floats are computed in FP32. Integers are
// scaled without overflow, truncate toward zero, and wrap when stored. Min and Max keep a NaN.
// `out` may be one of the sources if the two types have one size.
// Returns whether every stored value is finite.
bool combine(const Recipe& recipe, const std::byte* const* sources, int source_count,
             std::byte* out, size_t count, Stores stores = {});

inline bool convert(const Recipe& recipe, const std::byte* in, std::byte* out, size_t count) {
  return combine(recipe, &in, 1, out, count);
}

bool all_finite(DType type, const std::byte* data, size_t count);

// The type that holds a partial result without loss, if `scale` is still to be applied to it.
DType partial_type(DType type, const Scale& scale);

// "avx2" or "portable".
const char* kernel_name();

}  // namespace perseus
