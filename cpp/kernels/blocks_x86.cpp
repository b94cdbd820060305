#include "kernels/block_kernel.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include <cstring>

// Only these functions are compiled for wider vectors, so the module loads on any x86-64 processor.
namespace perseus {
namespace {

constexpr int kToNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

#define VECTOR __attribute__((target("avx2,f16c")))
namespace avx2_blocks {

constexpr char kName[] = "avx2";
using Floats = float __attribute__((vector_size(32)));
using Ints = int __attribute__((vector_size(32)));
using Words = unsigned __attribute__((vector_size(32)));

VECTOR inline unsigned largest(Ints values) {
  const auto all = reinterpret_cast<__m256i>(values);
  __m128i most = _mm_max_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0b01001110));
  return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0b10110001)));
}

VECTOR inline Ints to_ints(Floats values) {
  return reinterpret_cast<Ints>(_mm256_cvttps_epi32(values));
}

VECTOR inline Floats to_floats(Ints values) {
  return _mm256_cvtepi32_ps(reinterpret_cast<__m256i>(values));
}

VECTOR inline Floats load_halves(const std::byte* at) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
}

VECTOR inline void store_halves(std::byte* at, Floats values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(at), _mm256_cvtps_ph(values, kToNearest));
}

VECTOR inline Ints load_bytes(const std::byte* at) {
  long long bytes;
  std::memcpy(&bytes, at, sizeof bytes);
  return reinterpret_cast<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)));
}

VECTOR inline void store_bytes(std::byte* at, Ints values) {
  const auto all = reinterpret_cast<__m256i>(values);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  const long long bytes = _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
  std::memcpy(at, &bytes, sizeof bytes);
}

#include "kernels/blocks_vector.h"

}  // namespace avx2_blocks
#undef VECTOR

#define VECTOR __attribute__((target("avx512f,avx512dq,f16c")))
namespace avx512_blocks {

constexpr char kName[] = "avx512";
using Floats = float __attribute__((vector_size(64)));
using Ints = int __attribute__((vector_size(64)));
using Words = unsigned __attribute__((vector_size(64)));

// GCC 12 warns of its own header unless these have a mask.
constexpr __mmask16 kAll = 0xffff;

VECTOR inline unsigned largest(Ints values) {
  avx2_blocks::Ints halves[2];
  std::memcpy(halves, &values, sizeof halves);
  return avx2_blocks::largest(avx2_blocks::larger(halves[0], halves[1]));
}

VECTOR inline Ints to_ints(Floats values) {
  return reinterpret_cast<Ints>(_mm512_maskz_cvttps_epi32(kAll, values));
}

VECTOR inline Floats to_floats(Ints values) {
  return _mm512_maskz_cvtepi32_ps(kAll, reinterpret_cast<__m512i>(values));
}

VECTOR inline Floats load_halves(const std::byte* at) {
  return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)));
}

VECTOR inline void store_halves(std::byte* at, Floats values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(at),
                      _mm512_maskz_cvtps_ph(kAll, values, kToNearest));
}

VECTOR inline Ints load_bytes(const std::byte* at) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
  return reinterpret_cast<Ints>(_mm512_maskz_cvtepi8_epi32(kAll, bytes));
}

VECTOR inline void store_bytes(std::byte* at, Ints values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(at),
                   _mm512_maskz_cvtepi32_epi8(kAll, reinterpret_cast<__m512i>(values)));
}

#include "kernels/blocks_vector.h"

}  // namespace avx512_blocks
#undef VECTOR

}  // namespace

std::vector<BlockKernel> find_vector_block_kernels() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2")) return {};
  if (!__builtin_cpu_supports("avx512dq")) return {avx2_blocks::kKernel};
  return {avx2_blocks::kKernel, avx512_blocks::kKernel};
}

}  // namespace perseus

#else

std::vector<perseus::BlockKernel> perseus::find_vector_block_kernels() { return {}; }

#endif
