#pragma once

#include <cstddef>
#include <cstdint>

namespace perseus {

enum class DType : uint8_t {
  Float16,
  BFloat16,
  Float32,
  Float64,
  Bool,
  Int8,
  UInt8,
  Int16,
  UInt16,
  Int32,
  UInt32,
  Int64,
  UInt64,
  Int128,  // only for partial sums of integers that are still to be divided
};

enum class ReduceOp : uint8_t { Sum, Min, Max, Product };

constexpr size_t size_of(DType type) {
  constexpr size_t kSizes[] = {2, 2, 4, 8, 1, 1, 1, 2, 2, 4, 4, 8, 8, 16};
  return kSizes[static_cast<size_t>(type)];
}

constexpr bool is_float(DType type) { return type <= DType::Float64; }

constexpr bool is_16_bit_float(DType type) { return type <= DType::BFloat16; }

constexpr bool computes_in_float32(DType type) { return type <= DType::Float32; }

}  // namespace perseus
