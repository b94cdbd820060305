#pragma once

// The types that tensors and buffers hold. They round as cpp/kernels/float16.h does.

namespace perseus {
namespace kernels {

template <typename To, typename From>
__device__ __forceinline__ To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Each has the type that it is stored as, and the one that it is computed in.
struct Half {
  using Stored = unsigned short;
  using Value = float;
  static constexpr Stored kExponent = 0x7c00;
  static __device__ __forceinline__ Value read(Stored bits) { return half_to_float(bits); }
  static __device__ __forceinline__ Stored write(Value value) { return float_to_half(value); }
};

struct BFloat {
  using Stored = unsigned short;
  using Value = float;
  static constexpr Stored kExponent = 0x7f80;
  static __device__ __forceinline__ Value read(Stored bits) {
    return bits_as<float>(U32{bits} << 16);
  }
  static __device__ __forceinline__ Stored write(Value value) {
    const U32 word = bits_as<U32>(value);
    return value != value ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
  }
};

template <typename Bits, typename Native, Bits Exponent>
struct NativeFloat {
  using Stored = Bits;
  using Value = Native;
  static constexpr Stored kExponent = Exponent;
  static __device__ __forceinline__ Value read(Stored bits) { return bits_as<Value>(bits); }
  static __device__ __forceinline__ Stored write(Value value) { return bits_as<Stored>(value); }
};

using Float = NativeFloat<U32, float, 0x7f800000>;
using Double = NativeFloat<U64, double, 0x7ff0000000000000>;

template <typename Type>
__device__ __forceinline__ bool is_finite(typename Type::Stored bits) {
  return (bits & Type::kExponent) != Type::kExponent;
}

template <typename Value>
__device__ __forceinline__ Value scaled(Value value, const Launch& launch) {
  value *= static_cast<Value>(launch.factor);
  return launch.divisor == 1 ? value : value / static_cast<Value>(launch.divisor);
}

}  // namespace kernels
}  // namespace perseus
