#pragma once

#include <string>
#include <vector>

#include "kernels/variants.h"
#include "tests/harness/reference.h"

namespace perseus {

using reference::Bytes;

constexpr ReduceOp kAllOps[] = {ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product};
constexpr DType kCastTypes[] = {DType::Float16, DType::BFloat16, DType::Float32};

// combine() takes the processor's vector kernel, if it has one.
enum class Variant { Fastest, Portable };
constexpr Variant kVariants[] = {Variant::Fastest, Variant::Portable};

struct Combined {
  Bytes bytes;
  bool is_finite;
};

// Every buffer starts `misalignment` bytes into an allocation and ends with it, where
// AddressSanitizer sees an overrun.
inline Combined call(Variant variant, const Recipe& recipe, std::vector<Bytes> inputs,
                     size_t misalignment = 0, bool in_place = false) {
  const size_t count = inputs[0].size() / size_of(recipe.from);
  std::vector<const std::byte*> sources;
  for (Bytes& input : inputs) {
    input.insert(input.begin(), misalignment, std::byte{});
    input.shrink_to_fit();
    sources.push_back(input.data() + misalignment);
  }
  Bytes separate(misalignment + count * size_of(recipe.to), std::byte{0x55});
  Bytes& output = in_place ? inputs.back() : separate;
  std::byte* const out = output.data() + misalignment;
  const int source_count = static_cast<int>(sources.size());
  const bool is_finite =
      variant == Variant::Fastest
          ? combine(recipe, sources.data(), source_count, out, count)
          : combine_portable(recipe, sources.data(), source_count, out, 0, count);
  return {Bytes(output.begin() + misalignment, output.end()), is_finite};
}

inline std::string describe(const Recipe& recipe) {
  return "types " + std::to_string(static_cast<int>(recipe.from)) + " to " +
         std::to_string(static_cast<int>(recipe.to)) + ", op " +
         std::to_string(static_cast<int>(recipe.op)) + ", scale " +
         std::to_string(recipe.scale.factor) + " / " + std::to_string(recipe.scale.divisor);
}

}  // namespace perseus
