#include "tests/stand_in/driver/kernels.h"

#include <cstring>
#include <numeric>

#include "tests/stand_in/half.h"

namespace stand_in {
namespace {

struct Index {
  unsigned x;
};

// The last few windows in use, as a kernel goes back and forth between its buffers.
struct Windows {
  static constexpr unsigned kCount = 4;
  Accessor* accessor = nullptr;
  Window recent[kCount];
  unsigned misses = 0;
};

thread_local Windows windows;

__attribute__((noinline)) char* translate(const void* pointer, size_t bytes, size_t alignment,
                                          const char* verb) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  Windows& cache = windows;
  if (address & (alignment - 1)) {
    cache.accessor->complain(address, bytes, verb, "the address is misaligned");
    return nullptr;
  }
  for (const Window& window : cache.recent) {
    if (window.holds(address, bytes)) return window.at(address);
  }
  const Window found = cache.accessor->window(address, bytes, verb);
  if (!found.holds(address, bytes)) return nullptr;
  cache.recent[cache.misses++ % Windows::kCount] = found;
  return found.at(address);
}

}  // namespace
}  // namespace stand_in

// What kernels.cu expects of a host compiler.
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)

static thread_local stand_in::Index threadIdx, blockIdx;

namespace perseus::kernels {

template <typename T>
T load(const T* address) {
  T value;
  if (const char* found = stand_in::translate(address, sizeof(T), alignof(T), "reads")) {
    std::memcpy(&value, found, sizeof(T));
  } else {
    std::memset(static_cast<void*>(&value), stand_in::kPoison, sizeof(T));
  }
  return value;
}

template <typename T>
void store(T* address, const T& value) {
  if (char* found = stand_in::translate(address, sizeof(T), alignof(T), "writes")) {
    std::memcpy(found, &value, sizeof(T));
  }
}

using stand_in::float_to_half;
using stand_in::half_to_float;

}  // namespace perseus::kernels

#include "gpu/kernels.cu"

namespace stand_in {

Kernel find_kernel(std::string_view name) {
  using namespace perseus::kernels;
#define MATCH(kernel) \
  if (name == #kernel) return kernel;
  PERSEUS_KERNELS(MATCH)
#undef MATCH
  return nullptr;
}

void run_kernel(Kernel kernel, const perseus::kernels::Launch& argument, unsigned blocks,
                unsigned threads, uint64_t drawn, Accessor& accessor) {
  windows = {};
  windows.accessor = &accessor;
  // A stride with no factor in common with the number of blocks visits each of them once.
  uint64_t stride = (drawn >> 32) % blocks;
  while (std::gcd(stride, uint64_t{blocks}) != 1) ++stride;
  for (uint64_t i = 0; i < blocks; ++i) {
    blockIdx.x = (drawn % blocks + i * stride) % blocks;
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(argument);
  }
}

}  // namespace stand_in
