#pragma once

// All that the kernels need of a real GPU. The tests define their own, to run them on the host.

namespace perseus {
namespace kernels {

// Spelled out, or the compiler splits an access whose parts are then used one by one.
template <typename T>
__device__ __forceinline__ T load(const T* address) {
  if constexpr (alignof(T) < 16) {
    return *address;
  } else {
    U32 words[sizeof(T) / 4];
    for (U32 i = 0; i < sizeof(T) / 4; i += 4) {
      asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "l"(reinterpret_cast<const U32*>(address) + i));
    }
    T value;
    memcpy(&value, words, sizeof value);
    return value;
  }
}

template <typename T>
__device__ __forceinline__ void store(T* address, const T& value) {
  if constexpr (alignof(T) < 16) {
    *address = value;
  } else {
    U32 words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
    for (U32 i = 0; i < sizeof(T) / 4; i += 4) {
      asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};"
                   :
                   : "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3]),
                     "l"(reinterpret_cast<U32*>(address) + i));
    }
  }
}

__device__ __forceinline__ unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

}  // namespace kernels
}  // namespace perseus
