#include "kernels/combine.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/subnormals.h"
#include "kernels/variants.h"

namespace perseus {
namespace {

const VectorKernel* const kVectorKernel = find_vector_kernel();

constexpr size_t kLine = 64;
constexpr size_t kFewestBypassing = 1024;  // elements, since it ends with a fence

}  // namespace

bool combine(const Recipe& recipe, const std::byte* const* sources, int source_count,
             std::byte* out, size_t count, Stores stores) {
  const KeepSubnormals on_any_thread;
  const auto portably = [&](size_t first, size_t end) {
    if (first == end) return true;
    const bool finite = combine_portable(recipe, sources, source_count, out, first, end);
    const size_t width = size_of(recipe.to);
    if (stores.copy) {
      std::memcpy(stores.copy + first * width, out + first * width, (end - first) * width);
    }
    return finite;
  };
  const bool has_kernel =
      kVectorKernel && computes_in_float32(recipe.from) && recipe.op == ReduceOp::Sum;
  if (!has_kernel || count < VectorKernel::kBlock) return portably(0, count);

  const size_t until_line = -reinterpret_cast<uintptr_t>(out) % kLine;
  stores.bypass_caches &=
      recipe.to == DType::Float32 && count >= kFewestBypassing && until_line % sizeof(float) == 0;
  const size_t first = stores.bypass_caches ? until_line / sizeof(float) : 0;
  const size_t end = count - (count - first) % VectorKernel::kBlock;
  bool finite = portably(0, first);
  finite &= kVectorKernel->sum(recipe, sources, source_count, out, first, end, stores);
  finite &= portably(end, count);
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
