#include "tests/stand_in/nccl/arithmetic.h"

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tests/stand_in/half.h"

namespace stand_in {
namespace {

float bfloat_to_float(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

uint16_t float_to_bfloat(float value) {
  if (std::isnan(value)) return 0x7FFF;
  uint32_t wide;
  std::memcpy(&wide, &value, sizeof wide);
  const uint16_t kept = wide >> 16, dropped = wide & 0xFFFF;
  return kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2 == 1));
}

template <typename T>
T apply(ncclRedOp_t op, T a, T b) {
  // Integers wrap around, and a NaN loses every comparison.
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  if (op == ncclSum || op == ncclAvg)
    return static_cast<T>(static_cast<Wide>(a) + static_cast<Wide>(b));
  if (op == ncclProd) return static_cast<T>(static_cast<Wide>(a) * static_cast<Wide>(b));
  return std::isnan(a) || (op == ncclMin ? b < a : b > a) ? b : a;
}

template <auto widen, auto narrow>
uint16_t apply_as_float(ncclRedOp_t op, uint16_t a, uint16_t b) {
  return narrow(apply(op, widen(a), widen(b)));
}

template <typename T, T (*combine)(ncclRedOp_t, T, T) = apply<T>>
void reduce_as(char* total, const char* part, size_t bytes, ncclRedOp_t op) {
  for (size_t offset = 0; offset < bytes; offset += sizeof(T)) {
    T a, b;
    std::memcpy(&a, total + offset, sizeof(T));
    std::memcpy(&b, part + offset, sizeof(T));
    a = combine(op, a, b);
    std::memcpy(total + offset, &a, sizeof(T));
  }
}

template <typename T, T (*combine)(ncclRedOp_t, T, T) = apply<T>>
void multiply(char* part, size_t bytes, T factor) {
  for (size_t offset = 0; offset < bytes; offset += sizeof(T)) {
    T value;
    std::memcpy(&value, part + offset, sizeof(T));
    value = combine(ncclProd, value, factor);
    std::memcpy(part + offset, &value, sizeof(T));
  }
}

template <auto widen, auto narrow>
void multiply_as_float(char* part, size_t bytes, float factor) {
  multiply<uint16_t, apply_as_float<widen, narrow>>(part, bytes, narrow(factor));
}

struct Arithmetic {
  size_t size;
  void (*reduce)(char*, const char*, size_t, ncclRedOp_t);
};

Arithmetic arithmetic_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
      return {1, reduce_as<int8_t>};
    case ncclUint8:
      return {1, reduce_as<uint8_t>};
    case ncclInt32:
      return {4, reduce_as<int32_t>};
    case ncclUint32:
      return {4, reduce_as<uint32_t>};
    case ncclInt64:
      return {8, reduce_as<int64_t>};
    case ncclUint64:
      return {8, reduce_as<uint64_t>};
    case ncclFloat16:
      return {2, reduce_as<uint16_t, apply_as_float<half_to_float, float_to_half>>};
    case ncclBfloat16:
      return {2, reduce_as<uint16_t, apply_as_float<bfloat_to_float, float_to_bfloat>>};
    case ncclFloat32:
      return {4, reduce_as<float>};
    case ncclFloat64:
      return {8, reduce_as<double>};
    default:
      return {0, nullptr};
  }
}

}  // namespace

size_t size_of(ncclDataType_t type) { return arithmetic_of(type).size; }

bool can_average(ncclDataType_t type) {
  return type == ncclFloat16 || type == ncclBfloat16 || type == ncclFloat32 || type == ncclFloat64;
}

void scale_for_average(char* part, size_t bytes, ncclDataType_t type, int ranks) {
  const double factor = 1.0 / ranks;
  if (type == ncclFloat16) multiply_as_float<half_to_float, float_to_half>(part, bytes, factor);
  if (type == ncclBfloat16)
    multiply_as_float<bfloat_to_float, float_to_bfloat>(part, bytes, factor);
  if (type == ncclFloat32) multiply<float>(part, bytes, factor);
  if (type == ncclFloat64) multiply<double>(part, bytes, factor);
}

void reduce_into(char* total, const char* part, size_t bytes, ncclDataType_t type, ncclRedOp_t op) {
  arithmetic_of(type).reduce(total, part, bytes, op);
}

}  // namespace stand_in
