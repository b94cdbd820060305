#include "gpu/wire.h"

#include "gpu/nccl.h"

namespace perseus {

bool Wire::is_narrow(const Reduction& r) {
  return r.is_native && is_16_bit_float(r.type) && r.op == ReduceOp::Sum;
}

Wire Wire::uncompressed(const Reduction& r) {
  using kernels::Encoding;
  if (is_narrow(r)) return {r.type};
  if (is_float(r.type)) {
    // NCCL would round a 16-bit sum at each hop, and its Min and Max may drop a NaN.
    const bool narrow = computes_in_float32(r.type);
    const DType key = narrow ? DType::Int32 : DType::Int64;
    if (r.op == ReduceOp::Min) return {key, Encoding::MinKey};
    if (r.op == ReduceOp::Max) return {key, Encoding::MaxKey};
    return {narrow ? DType::Float32 : DType::Float64};
  }
  const bool divides = !r.postscale.is_identity();
  if (!divides && r.prescale == 1 && nccl::type_of(r.type) != nccl::kNoType) return {r.type};
  if (divides && r.op == ReduceOp::Sum && size_of(r.type) == 8) {
    return {DType::Int64, Encoding::Halves};
  }
  return {r.type == DType::UInt64 ? DType::UInt64 : DType::Int64, Encoding::Wide};
}

}  // namespace perseus
