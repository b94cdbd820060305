// FP16 as the compiler converts it, to nearest even, independently of the product's code.
#pragma once

#include <cstring>

namespace stand_in {

inline unsigned short float_to_half(float value) {
  const auto half = static_cast<_Float16>(value);
  unsigned short bits;
  std::memcpy(&bits, &half, sizeof bits);
  return bits;
}

inline float half_to_float(unsigned short bits) {
  _Float16 half;
  std::memcpy(&half, &bits, sizeof half);
  return static_cast<float>(half);
}

}  // namespace stand_in
