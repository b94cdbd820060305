#include "kernels/combine.h"

#include <algorithm>

#include "kernels/variants.h"

namespace perseus {
namespace {

const VectorKernel* const kVectorKernel = find_vector_kernel();

}  // namespace

bool combine(const Recipe& recipe, const std::byte* const* sources, int source_count,
             std::byte* out, size_t count) {
  size_t done = 0;
  bool finite = true;
  if (kVectorKernel && computes_in_float32(recipe.from) && recipe.op == ReduceOp::Sum) {
    done = count - count % VectorKernel::kBlock;
    if (done > 0) finite = kVectorKernel->sum(recipe, sources, source_count, out, done);
  }
  if (done < count) finite &= combine_portable(recipe, sources, source_count, out, done, count);
  return finite;
}

bool all_finite(DType type, const std::byte* data, size_t count) {
  if (!is_float(type)) return true;
  std::byte discarded[4096];
  const size_t width = size_of(type);
  const size_t step = sizeof discarded / width;
  for (size_t at = 0; at < count; at += step) {
    if (!convert({type, type}, data + at * width, discarded, std::min(step, count - at))) {
      return false;
    }
  }
  return true;
}

DType partial_type(DType type, const Scale& scale) {
  if (is_16_bit_float(type)) return DType::Float32;
  return is_float(type) || scale.is_identity() ? type : DType::Int128;
}

const char* kernel_name() { return kVectorKernel ? kVectorKernel->name : "portable"; }

}  // namespace perseus
