#include "kernels/copies.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace perseus {
namespace {

void copy_past_caches(char* to, const char* from, size_t size) {
  size_t done = 0;
#if defined(__x86_64__)
  constexpr size_t kWidth = sizeof(__m128i);
  for (; reinterpret_cast<uintptr_t>(to) % kWidth == 0 && done + kWidth <= size; done += kWidth) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done));
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done), bytes);
  }
#endif
  if (done < size) std::memcpy(to + done, from + done, size - done);
}

}  // namespace

void swap_pieces(const std::vector<PiecePair>& pairs) {
  for (const PiecePair& pair : pairs) {
    std::swap_ranges(pair.first, pair.first + pair.size, pair.second);
  }
}

bool back_up_pieces(std::vector<PiecePair> pairs) {
  std::sort(pairs.begin(), pairs.end(),
            [](const PiecePair& a, const PiecePair& b) { return a.first < b.first; });
  const auto overlap = [](const PiecePair& a, const PiecePair& b) {
    return a.first + a.size > b.first;
  };
  if (std::adjacent_find(pairs.begin(), pairs.end(), overlap) != pairs.end()) return false;
  for (const PiecePair& pair : pairs) copy_past_caches(pair.second, pair.first, pair.size);
#if defined(__x86_64__)
  _mm_sfence();
#endif
  return true;
}

}  // namespace perseus
