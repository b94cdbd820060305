#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace perseus {

// The two 16-bit float formats, in portable code that gives the same bits as the vector kernels:
// both round to nearest, ties to even.

template <typename To, typename From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct Float16 {
  uint16_t bits;

  Float16() = default;

  explicit Float16(float value) {
    const auto word = bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffff;
    uint32_t result;
    if (magnitude > 0x7f800000) {  // NaN
      result = 0x7e00 | ((magnitude >> 13) & 0x3ff);
    } else if (magnitude >= 0x477ff000) {  // 65520 and above round to infinity
      result = 0x7c00;
    } else if (magnitude < 0x38800000) {
      // Subnormal: floats near 0.5 are 2^-24 apart, so this addition does the rounding.
      result = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<uint32_t>(0.5f);
    } else {
      result = (magnitude - kBiasDifference + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    }
    bits = static_cast<uint16_t>(((word >> 16) & 0x8000) | result);
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7fffu;
    uint32_t result = (magnitude << 13) + kBiasDifference;
    if (magnitude >= 0x7c00) result |= 0x7f800000;
    if (magnitude < 0x0400) result = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    return bit_cast<float>(((bits & 0x8000u) << 16) | result);
  }

 private:
  static constexpr uint32_t kBiasDifference = (127 - 15) << 23;
};

struct BFloat16 {
  static constexpr uint16_t kNaN = 0x7fc0;

  uint16_t bits;

  BFloat16() = default;

  explicit BFloat16(float value) {
    const auto word = bit_cast<uint32_t>(value);
    const auto rounded = static_cast<uint16_t>((word + 0x7fff + ((word >> 16) & 1)) >> 16);
    bits = std::isnan(value) ? kNaN : rounded;
  }

  explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

}  // namespace perseus
