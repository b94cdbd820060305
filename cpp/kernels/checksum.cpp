#include "kernels/checksum.h"

#include <array>
#include <cstring>
#include <numeric>

#include "kernels/variants.h"
#include "support/hash.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// A piece is cut into stripes, and each 64-bit word of a stripe goes to a state of its own. The
// word is xored in, and the state is stirred twice, once for each of its halves. A stir can be
// undone, so a state never forgets one changed word. It multiplies only 32 by 32 bits, which
// vectors can do.

namespace perseus {
namespace {

using States = std::array<uint64_t, 32>;  // enough to hide the latency of the multiplications
using Absorb = void (*)(States& states, const char* data, size_t stripes);

constexpr size_t kStripe = sizeof(States);
constexpr uint32_t kStirFactor =
    0x9e3779b8;  // even, so the low half is multiplied by an odd number

uint64_t stir(uint64_t state) {
  state += (state & UINT32_MAX) * kStirFactor;
  return state << 32 | state >> 32;
}

void absorb_portable(States& states, const char* data, size_t stripes) {
  for (; stripes > 0; --stripes, data += kStripe) {
    States words;
    std::memcpy(words.data(), data, kStripe);
    for (size_t i = 0; i < states.size(); ++i) states[i] = stir(stir(states[i] ^ words[i]));
  }
}

#if defined(__x86_64__)

__attribute__((target("avx2"))) __m256i stir(__m256i state) {
  state = _mm256_add_epi64(state, _mm256_mul_epu32(state, _mm256_set1_epi64x(kStirFactor)));
  return _mm256_shuffle_epi32(state, _MM_SHUFFLE(2, 3, 0, 1));
}

__attribute__((target("avx2"))) void absorb_avx2(States& states, const char* data, size_t stripes) {
  __m256i vectors[kStripe / sizeof(__m256i)];
  std::memcpy(vectors, states.data(), kStripe);
  for (; stripes > 0; --stripes) {
#pragma GCC unroll 8
    for (__m256i& vector : vectors) {
      const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data));
      vector = stir(stir(_mm256_xor_si256(vector, words)));
      data += sizeof words;
    }
  }
  std::memcpy(states.data(), vectors, kStripe);
}

const Absorb kFastestAbsorb = find_vector_kernel() ? absorb_avx2 : absorb_portable;

#else

const Absorb kFastestAbsorb = absorb_portable;

#endif

uint64_t checksum_with(Absorb absorb, const std::vector<std::string_view>& pieces) {
  Hash hash(pieces.size());
  for (std::string_view piece : pieces) {
    States states;
    std::iota(states.begin(), states.end(), hash.add(piece.size()).value());
    absorb(states, piece.data(), piece.size() / kStripe);
    char rest[kStripe] = {};
    piece.copy(rest, kStripe, piece.size() - piece.size() % kStripe);
    absorb(states, rest, 1);
    for (uint64_t state : states) hash.add(state);
  }
  return hash.value() >> 2;
}

}  // namespace

uint64_t checksum(const std::vector<std::string_view>& pieces) {
  return checksum_with(kFastestAbsorb, pieces);
}

uint64_t checksum_portable(const std::vector<std::string_view>& pieces) {
  return checksum_with(absorb_portable, pieces);
}

}  // namespace perseus
