#pragma once

// Between the FP32 buffer and a block format; see Slices. A thread takes one block.

namespace perseus {
namespace kernels {

// Eight values, as they are moved at once.
struct alignas(16) Floats {
  float at[8];
};

template <int kBits>
struct alignas(kBits) Packed {
  U32 words[kBits / 4];
};

constexpr U32 kEights = block::kValues / 8;

template <int kBits>
struct Place {
  Packed<kBits>* values;
  unsigned short* scale;
};

template <int kBits>
__device__ __forceinline__ Place<kBits> place_of(const Slices& wire, U32 slice, U32 index) {
  auto* const values = reinterpret_cast<Packed<kBits>*>(static_cast<char*>(wire.data) +
                                                        U64{slice} * wire.bytes_each);
  return {values + index * kEights,
          reinterpret_cast<unsigned short*>(values + wire.blocks_each * kEights) + index};
}

// Of the block that begins at this element of the buffer.
__device__ __forceinline__ U64 noise_at(const Launch& launch, U64 element) {
  const Run run = run_at(
      launch, find_run(launch, [&](const Run* each) { return load(&each->offset) <= element; }));
  return block::in_turn(run.noise + (element - run.offset) / block::kValues, launch.wire.turn);
}

template <int kBits>
__device__ __forceinline__ void encode_block(const Launch& launch) {
  const Slices& wire = launch.wire;
  const U32 index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= wire.count * wire.blocks_each) return;
  const U64 first = wire.first + U64{index} * block::kValues;
  const Floats* const in = static_cast<const Floats*>(launch.buffer) + first / 8;
  const auto out = place_of<kBits>(wire, index / wire.blocks_each, index % wire.blocks_each);

  U32 peak = 0;
  ROLLED for (U32 eight = 0; eight < kEights; ++eight) {
    const Floats values = load(in + eight);
    UNROLL for (U32 i = 0; i < 8; ++i) block::admitted(values.at[i], peak);
  }
  const U32 scale = block::scale_for<kBits>(peak);
  store<unsigned short>(out.scale, scale);

  U32 draw = kBits < 16 ? block::first_draw(noise_at(launch, first)) : 0;
  ROLLED for (U32 eight = 0; eight < kEights; ++eight) {
    const Floats values = load(in + eight);
    Packed<kBits> packed = {};
    UNROLL for (U32 i = 0; i < 8; ++i, draw += block::kStride) {
      const float value = block::admitted(values.at[i], peak);
      const U32 bits = kBits == 16 ? float_to_half(value * block::factor_to_half(scale))
                                   : block::level_of<kBits>(value, scale, draw);
      packed.words[i * kBits / 32] |= bits << (32 - kBits) >> (32 - kBits - i * kBits % 32);
    }
    store(out.values + eight, packed);
  }
}

template <int kBits>
__device__ __forceinline__ void decode_block(const Launch& launch) {
  const Slices& wire = launch.wire;
  const U32 index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= wire.count / wire.summed * wire.blocks_each) return;
  Floats* const out = static_cast<Floats*>(launch.buffer) + wire.first / 8 + U64{index} * kEights;
  ROLLED for (U32 eight = 0; eight < kEights; ++eight) {
    Floats totals = {};
    ROLLED for (U32 source = 0; source < wire.summed; ++source) {
      const auto in =
          place_of<kBits>(wire, index / wire.blocks_each + source, index % wire.blocks_each);
      const float unit = block::unit_of<kBits>(load(in.scale));
      const Packed<kBits> packed = load(in.values + eight);
      UNROLL for (U32 i = 0; i < 8; ++i) {
        const U32 top = packed.words[i * kBits / 32] << (32 - kBits - i * kBits % 32);
        totals.at[i] += kBits == 16
                            ? half_to_float(top >> 16) * unit
                            : block::value_of<kBits>(static_cast<int>(top) >> (32 - kBits), unit);
      }
    }
    store(out + eight, totals);
  }
}

}  // namespace kernels
}  // namespace perseus
