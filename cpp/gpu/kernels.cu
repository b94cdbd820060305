// Packs many tensors into one buffer, and unpacks them, in one launch each. Encodes that buffer
// in a block format, and decodes it.
// After a change here or in the headers below, scripts/ptx makes kernels.ptx again.

// clang-format off
#include "gpu/kernel_abi.h"
#include "kernels/block_math.h"
#ifdef __CUDACC__
#include "gpu/kernel_primitives.cuh"
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
#include <string.h>
#define UNROLL
#define ROLLED
#endif
#include "gpu/kernel_numbers.cuh"
#include "gpu/kernel_tiles.cuh"
#include "gpu/kernel_recode.cuh"
#include "gpu/kernel_blocks.cuh"
// clang-format on

namespace perseus {
namespace kernels {

// What a thread moves with one or two 16-byte accesses.
template <typename T, U32 Count>
struct alignas(16) Group {
  T at[Count];
};

// Writes convert(element) for each element of the tile. A thread issues all its loads before its
// first store, which is what keeps the memory busy.
template <typename From, typename To, U32 TileSize, typename Convert>
__device__ __forceinline__ void transform(const Tile& tile, Convert convert) {
  constexpr U32 kGroup = 16 / (sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
  constexpr U32 kTurns = TileSize / kGroup / kThreads;
  using In = Group<From, kGroup>;
  using Out = Group<To, kGroup>;
  const bool aligned = (bits_as<U64>(tile.from) | bits_as<U64>(tile.to)) % 16 == 0;
  const U32 groups = aligned ? tile.count / kGroup : 0;

  In in[kTurns];
  UNROLL for (U32 turn = 0; turn < kTurns; ++turn) {
    const U32 group = turn * kThreads + threadIdx.x;
    if (group < groups) in[turn] = load(static_cast<const In*>(tile.from) + group);
  }
  UNROLL for (U32 turn = 0; turn < kTurns; ++turn) {
    const U32 group = turn * kThreads + threadIdx.x;
    if (group >= groups) break;
    Out out;
    if constexpr (sizeof(From) == 1) {
      out = in[turn];  // bytes are only ever copied
    } else {
      UNROLL for (U32 i = 0; i < kGroup; ++i) out.at[i] = convert(in[turn].at[i]);
    }
    store(static_cast<Out*>(tile.to) + group, out);
  }
  for (U32 i = groups * kGroup + threadIdx.x; i < tile.padded; i += kThreads) {
    const To value = i < tile.count ? convert(load(static_cast<const From*>(tile.from) + i)) : 0;
    store(static_cast<To*>(tile.to) + i, value);
  }
}

template <typename FromType, typename ToType>
__device__ __forceinline__ void convert_tile(const Launch& launch) {
  using From = typename FromType::Stored;
  using To = typename ToType::Stored;
  if (launch.gate && load(launch.gate) == launch.turn) {
    if (blockIdx.x == 0 && threadIdx.x == 0) store<unsigned char>(launch.overflowed, 1);
    return;
  }
  const bool packs = launch.packs;
  const Tile tile = find_tile(launch, kTile, packs ? sizeof(From) : sizeof(To),
                              packs ? sizeof(To) : sizeof(From));
  bool in_is_finite = true;
  bool out_is_finite = true;
  transform<From, To, kTile>(tile, [&](From given) {
    const To result = ToType::write(scaled(FromType::read(given), launch));
    in_is_finite &= is_finite<FromType>(given);
    out_is_finite &= is_finite<ToType>(result);
    return result;
  });
  report(launch, tile, packs ? in_is_finite : out_is_finite);
}

__device__ __forceinline__ void copy_tile(const Launch& launch) {
  using Byte = unsigned char;
  transform<Byte, Byte, kByteTile>(find_tile(launch, kByteTile, 1, 1), [](Byte x) { return x; });
}

// Over the first `only.count` elements of the buffer, a multiple of kRunAlignment.
template <typename Type>
__device__ __forceinline__ void scan_tile(const Launch& launch) {
  using Eight = Group<typename Type::Stored, 8>;
  bool finite = true;
  UNROLL for (U32 turn = 0; turn < kScanTile / 8 / kThreads; ++turn) {
    const U32 group = blockIdx.x * (kScanTile / 8) + turn * kThreads + threadIdx.x;
    Eight values = {};
    if (group < launch.only.count / 8) values = load(static_cast<Eight*>(launch.buffer) + group);
    for (U32 i = 0; i < 8; ++i) finite &= is_finite<Type>(values.at[i]);
  }
  if (!finite) store(launch.gate, launch.turn);
}

#define KERNEL(name, ...)                                                            \
  extern "C" __global__ void __launch_bounds__(kThreads) name(const Launch launch) { \
    __VA_ARGS__(launch);                                                             \
  }

KERNEL(copy_bytes, copy_tile)
KERNEL(f16_to_f16, convert_tile<Half, Half>)
KERNEL(f16_to_f32, convert_tile<Half, Float>)
KERNEL(bf16_to_bf16, convert_tile<BFloat, BFloat>)
KERNEL(bf16_to_f32, convert_tile<BFloat, Float>)
KERNEL(f32_to_f16, convert_tile<Float, Half>)
KERNEL(f32_to_bf16, convert_tile<Float, BFloat>)
KERNEL(f32_to_f32, convert_tile<Float, Float>)
KERNEL(f64_to_f64, convert_tile<Double, Double>)
KERNEL(recode, recode_tile)
KERNEL(scan_f16, scan_tile<Half>)
KERNEL(scan_bf16, scan_tile<BFloat>)
KERNEL(encode_16, encode_block<16>)
KERNEL(encode_8, encode_block<8>)
KERNEL(encode_4, encode_block<4>)
KERNEL(decode_16, decode_block<16>)
KERNEL(decode_8, decode_block<8>)
KERNEL(decode_4, decode_block<4>)

}  // namespace kernels
}  // namespace perseus

#undef KERNEL
#undef ROLLED
#undef UNROLL
