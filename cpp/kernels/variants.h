#pragma once

#include <cmath>

#include "kernels/combine.h"

// The implementations behind combine(). They give the same bits, apart from NaN payloads.
namespace perseus {

// Handles the elements from `first` to `count`.
bool combine_portable(const Recipe& recipe, const std::byte* const* sources, int source_count,
                      std::byte* out, size_t first, size_t count);

struct VectorKernel {
  static constexpr size_t kBlock = 32;

  const char* name;
  // Sums of types that compute in FP32, for a whole number of blocks from `first` on. It bypasses
  // the caches only for FP32 results, the first of which must then begin a cache line.
  bool (*sum)(const Recipe& recipe, const std::byte* const* sources, int source_count,
              std::byte* out, size_t first, size_t end, Stores stores);
};

// Null where this processor has none.
const VectorKernel* find_vector_kernel();

// Dividing by a power of two is multiplying by its inverse, which is cheaper.
inline Scale simplified(Scale scale) {
  int exponent;
  if (std::frexp(scale.divisor, &exponent) != 0.5) return scale;
  return {scale.factor / scale.divisor, 1};
}

}  // namespace perseus
