#include <cstring>

#include "kernels/block_kernel.h"
#include "kernels/float16.h"

namespace perseus {
namespace portable_blocks {
namespace {

using block::kValues;

// At 4 bits, byte i has value i in its low half and value i + 16 in its high half.
template <int kBits>
void put(std::byte* out, unsigned i, float value, unsigned scale, unsigned draw) {
  if constexpr (kBits == 16) {
    const Float16 half(value * block::factor_to_half(scale));
    std::memcpy(out + i * sizeof half, &half, sizeof half);
  } else {
    const auto level = static_cast<std::byte>(block::level_of<kBits>(value, scale, draw));
    if (kBits == 8 || i < kValues / 2) {
      out[i] = kBits == 8 ? level : level & std::byte{15};
    } else {
      out[i - kValues / 2] |= level << 4;
    }
  }
}

template <int kBits>
float get(const std::byte* in, unsigned i, float unit) {
  if constexpr (kBits == 16) {
    Float16 half;
    std::memcpy(&half, in + i * sizeof half, sizeof half);
    return static_cast<float>(half) * unit;
  } else {
    const std::byte top = kBits == 8 ? in[i] : i < kValues / 2 ? in[i] << 4 : in[i - kValues / 2];
    return block::value_of<kBits>(static_cast<int8_t>(top) >> (8 - kBits), unit);
  }
}

template <int kBits>
bool encode(const std::byte* in, size_t blocks, block::Noise noise, std::byte* out) {
  bool finite = true;
  for (size_t b = 0; b < blocks; ++b, out += block_bytes(kBits)) {
    float values[kValues];
    std::memcpy(values, in + b * sizeof values, sizeof values);
    unsigned peak = 0;
    for (float& value : values) {
      value = block::admitted(value, peak);
      finite &= std::isfinite(value);
    }
    const unsigned scale = block::scale_for<kBits>(peak), draw = block::first_draw(noise + b);
    for (unsigned i = 0; i < kValues; ++i) {
      put<kBits>(out, i, values[i], scale, draw + i * block::kStride);
    }
    write_scale<kBits>(out, scale);
  }
  return finite;
}

template <int kBits>
bool decode(const std::byte* const* sources, int source_count, size_t offset, Scale scale,
            std::byte* out, size_t blocks) {
  bool finite = true;
  for (size_t b = 0; b < blocks; ++b, offset += block_bytes(kBits)) {
    float totals[kValues] = {};
    for (int source = 0; source < source_count; ++source) {
      const std::byte* const in = sources[source] + offset;
      const float unit = read_unit<kBits>(in);
      for (unsigned i = 0; i < kValues; ++i) totals[i] += get<kBits>(in, i, unit);
    }
    for (float& total : totals) {
      total = total * static_cast<float>(scale.factor) / static_cast<float>(scale.divisor);
      finite &= std::isfinite(total);
    }
    std::memcpy(out + b * sizeof totals, totals, sizeof totals);
  }
  return finite;
}

template <int kBits>
constexpr BlockKernel::Functions kFunctions{encode<kBits>, decode<kBits>};

}  // namespace
}  // namespace portable_blocks

const BlockKernel kPortableBlocks{"portable", portable_blocks::kFunctions<16>,
                                  portable_blocks::kFunctions<8>, portable_blocks::kFunctions<4>};

}  // namespace perseus
