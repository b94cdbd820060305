#pragma once

// The rare reductions that NCCL cannot do as the host does; see Encoding.

namespace perseus {
namespace kernels {

using I64 = long long;
using I128 = __int128;

// A float's bits, as an integer that sorts as the float does. It is its own inverse.
template <typename Key>
__device__ __forceinline__ Key in_order(Key bits) {
  constexpr Key kMagnitude = static_cast<Key>(~U64{0} >> (65 - 8 * sizeof(Key)));
  return bits < 0 ? bits ^ kMagnitude : bits;
}

// Returns whether the tensor's element is finite.
template <typename Type, typename Key>
__device__ __forceinline__ bool recode_float(const Launch& launch, const Tile& tile, U32 i) {
  using Stored = typename Type::Stored;
  using Value = typename Type::Value;
  if (!launch.packs) {
    const Key key = load(static_cast<const Key*>(tile.from) + i);
    const Stored result = Type::write(scaled(bits_as<Value>(in_order(key)), launch));
    store(static_cast<Stored*>(tile.to) + i, result);
    return is_finite<Type>(result);
  }
  const Stored given = i < tile.count ? load(static_cast<const Stored*>(tile.from) + i) : 0;
  const Value value = scaled(Type::read(given), launch);
  const Key lowest = static_cast<Key>(U64{1} << (8 * sizeof(Key) - 1));
  const Key nan = launch.encoding == Encoding::MinKey ? lowest : ~lowest;
  store(static_cast<Key*>(tile.to) + i, value != value ? nan : in_order(bits_as<Key>(value)));
  return is_finite<Type>(given);
}

// The value that the tensor's type makes of these bits.
__device__ __forceinline__ I128 wrapped(I128 value, const Launch& launch) {
  if (launch.number == Number::Bool) return value != 0;
  const U32 spare = 64 - 8 * launch.width;
  const U64 raised = static_cast<U64>(value) << spare;
  if (launch.number == Number::Signed) return static_cast<I64>(raised) >> spare;
  return raised >> spare;
}

// Truncates toward zero.
__device__ __forceinline__ I128 scaled_integer(I128 value, const Launch& launch) {
  if (launch.factor == 1) return launch.divisor == 1 ? value : value / I64(launch.divisor);
  const double limit = 0x1p126;
  const double result = static_cast<double>(value) * launch.factor / launch.divisor;
  return static_cast<I128>(result < -limit ? -limit : result > limit ? limit : result);
}

__device__ __forceinline__ void encode_integer(const Launch& launch, const Tile& tile, U32 i) {
  const auto* const from = static_cast<const unsigned char*>(tile.from) + i * launch.width;
  U64 bits = 0;
  for (U32 byte = 0; i < tile.count && byte < launch.width; ++byte) {
    bits |= U64{load(from + byte)} << 8 * byte;
  }
  const I128 value = wrapped(scaled_integer(wrapped(bits, launch), launch), launch);
  I64* const to = static_cast<I64*>(tile.to);
  if (launch.encoding == Encoding::Wide) return store(to + i, static_cast<I64>(value));
  store(to + 2 * i, static_cast<I64>(value & 0xffffffff));
  store(to + 2 * i + 1, static_cast<I64>(value >> 32));
}

__device__ __forceinline__ void decode_integer(const Launch& launch, const Tile& tile, U32 i) {
  const I64* const from = static_cast<const I64*>(tile.from);
  I128 value;
  if (launch.encoding == Encoding::Halves) {
    value = I128{load(from + 2 * i + 1)} * (I64{1} << 32) + load(from + 2 * i);
  } else {
    value = load(from + i);
    if (launch.width == 8) value = wrapped(value, launch);
  }
  const U64 bits = static_cast<U64>(wrapped(scaled_integer(value, launch), launch));
  auto* const to = static_cast<unsigned char*>(tile.to) + i * launch.width;
  for (U32 byte = 0; byte < launch.width; ++byte) {
    store(to + byte, static_cast<unsigned char>(bits >> 8 * byte));
  }
}

__device__ __forceinline__ void recode_tile(const Launch& launch) {
  const bool has_short_key = launch.number < Number::Double;
  const U32 buffer_width = has_short_key ? 4 : launch.encoding == Encoding::Halves ? 16 : 8;
  const Tile tile = find_tile(launch, kTile, launch.width, buffer_width);
  bool finite = true;
  for (U32 i = threadIdx.x; i < tile.padded; i += kThreads) {
    switch (launch.number) {
      case Number::Half:
        finite &= recode_float<Half, int>(launch, tile, i);
        break;
      case Number::BFloat:
        finite &= recode_float<BFloat, int>(launch, tile, i);
        break;
      case Number::Float:
        finite &= recode_float<Float, int>(launch, tile, i);
        break;
      case Number::Double:
        finite &= recode_float<Double, I64>(launch, tile, i);
        break;
      default:
        launch.packs ? encode_integer(launch, tile, i) : decode_integer(launch, tile, i);
    }
  }
  report(launch, tile, finite);
}

}  // namespace kernels
}  // namespace perseus
