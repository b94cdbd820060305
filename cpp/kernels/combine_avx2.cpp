#include "kernels/variants.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include <algorithm>
#include <type_traits>

#include "kernels/float16.h"

// Only these functions are compiled for AVX2, so the module loads on any x86-64 processor.
#define AVX2 __attribute__((target("avx2,f16c")))

namespace perseus {
namespace {

constexpr size_t kWidth = 8;
constexpr size_t kVectors = VectorKernel::kBlock / kWidth;

// Each format loads and stores 8 values. kOverflow is the bit pattern of the least FP32 magnitude
// that is not finite once stored.
struct F32 {
  static constexpr size_t kSize = 4;
  static constexpr int kOverflow = 0x7f800000;
  AVX2 static __m256 load(const std::byte* at) {
    return _mm256_loadu_ps(reinterpret_cast<const float*>(at));
  }
  AVX2 static void store(std::byte* at, __m256 value) {
    _mm256_storeu_ps(reinterpret_cast<float*>(at), value);
  }
};

struct F16 {
  static constexpr size_t kSize = 2;
  static constexpr int kOverflow = 0x477ff000;
  AVX2 static __m256 load(const std::byte* at) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
  }
  AVX2 static void store(std::byte* at, __m256 value) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(at),
                     _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
  }
};

struct BF16 {
  static constexpr size_t kSize = 2;
  static constexpr int kOverflow = 0x7f7f8000;
  AVX2 static __m256 load(const std::byte* at) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }
  AVX2 static void store(std::byte* at, __m256 value) {
    const __m256i word = _mm256_castps_si256(value);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(word, 16), _mm256_set1_epi32(1));
    const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    const __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(word, bias), 16);
    const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
    const __m256i bits = _mm256_blendv_epi8(rounded, _mm256_set1_epi32(BFloat16::kNaN), nan);
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(at),
        _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
  }
};

// kSources is their number if that is known, or else 0.
template <typename From, typename To, int kSources = 0>
AVX2 bool sum(Scale scale, const std::byte* const* given, int source_count, std::byte* out,
              size_t first, size_t end, Stores stores) {
  const std::byte* known[kSources + 1];  // which the stores cannot alias
  std::copy_n(given, kSources, known);
  const std::byte* const* const sources = kSources ? known : given;
  if (kSources) source_count = kSources;
  const bool multiplies = scale.factor != 1;
  const bool divides = scale.divisor != 1;
  const __m256 factor = _mm256_set1_ps(static_cast<float>(scale.factor));
  const __m256 divisor = _mm256_set1_ps(static_cast<float>(scale.divisor));
  const __m256i magnitude = _mm256_set1_epi32(0x7fffffff);
  __m256i largest = _mm256_setzero_si256();  // as integers, NaNs are larger than infinity
  for (size_t at = first; at < end; at += VectorKernel::kBlock) {
    __m256 total[kVectors];
    for (size_t v = 0; v < kVectors; ++v) {
      total[v] = From::load(sources[0] + (at + v * kWidth) * From::kSize);
    }
    for (int source = 1; source < source_count; ++source) {
      const std::byte* const next = sources[source] + at * From::kSize;
      for (size_t v = 0; v < kVectors; ++v) {
        total[v] = _mm256_add_ps(total[v], From::load(next + v * kWidth * From::kSize));
      }
    }
    for (size_t v = 0; v < kVectors; ++v) {
      if (multiplies) total[v] = _mm256_mul_ps(total[v], factor);
      if (divides) total[v] = _mm256_div_ps(total[v], divisor);
      largest =
          _mm256_max_epi32(largest, _mm256_and_si256(_mm256_castps_si256(total[v]), magnitude));
    }
    for (size_t v = 0; v < kVectors; ++v) {
      std::byte* const to = out + (at + v * kWidth) * To::kSize;
      if (std::is_same_v<To, F32> && stores.bypass_caches) {
        _mm256_stream_ps(reinterpret_cast<float*>(to), total[v]);
      } else {
        To::store(to, total[v]);
      }
    }
    for (size_t v = 0; stores.copy && v < kVectors; ++v) {
      To::store(stores.copy + (at + v * kWidth) * To::kSize, total[v]);
    }
  }
  if (stores.bypass_caches) _mm_sfence();
  return !_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, _mm256_set1_epi32(To::kOverflow - 1)));
}

bool sum_any(const Recipe& recipe, const std::byte* const* sources, int source_count,
             std::byte* out, size_t first, size_t end, Stores stores) {
  using Sum = decltype(&sum<F32, F32>);
  static constexpr Sum kByTypes[3][3] = {{sum<F16, F16>, sum<F16, BF16>, sum<F16, F32>},
                                         {sum<BF16, F16>, sum<BF16, BF16>, sum<BF16, F32>},
                                         {sum<F32, F16>, sum<F32, BF16>, sum<F32, F32>}};
  Sum kernel = kByTypes[static_cast<int>(recipe.from)][static_cast<int>(recipe.to)];
  if (kernel == sum<F32, F32> && source_count == 2) kernel = sum<F32, F32, 2>;
  return kernel(simplified(recipe.scale), sources, source_count, out, first, end, stores);
}

}  // namespace

const VectorKernel* find_vector_kernel() {
  static constexpr VectorKernel kAvx2{"avx2", sum_any};
  __builtin_cpu_init();
  // Every processor with AVX2 has F16C, and older compilers cannot ask for it by name.
  return __builtin_cpu_supports("avx2") ? &kAvx2 : nullptr;
}

}  // namespace perseus

#else

const perseus::VectorKernel* perseus::find_vector_kernel() { return nullptr; }

#endif
