#pragma once

#include <vector>

#include "kernels/block_math.h"
#include "kernels/combine.h"

// The implementations behind BlockFormat. They take whole blocks, and FP32 at any address.
namespace perseus {

constexpr size_t value_bytes(int bits) { return block::kValues * bits / 8; }
constexpr size_t block_bytes(int bits) { return value_bytes(bits) + (bits == 16 ? 1 : 2); }

struct BlockKernel {
  // Both return whether all floats were finite.
  struct Functions {
    bool (*encode)(const std::byte* in, size_t blocks, block::Noise noise, std::byte* out);
    bool (*decode)(const std::byte* const* sources, int source_count, size_t offset, Scale scale,
                   std::byte* out, size_t blocks);
  };

  const char* name;
  Functions of_16, of_8, of_4;

  const Functions& of(int bits) const { return bits == 16 ? of_16 : bits == 8 ? of_8 : of_4; }
};

// Those that this processor can run, from the portable one to the fastest.
const std::vector<BlockKernel>& block_kernels();

extern const BlockKernel kPortableBlocks;
std::vector<BlockKernel> find_vector_block_kernels();

template <int kBits>
void write_scale(std::byte* block, unsigned scale) {
  block[value_bytes(kBits)] = static_cast<std::byte>(scale);
  if (kBits < 16) block[value_bytes(kBits) + 1] = static_cast<std::byte>(scale >> 8);
}

template <int kBits>
float read_unit(const std::byte* block) {
  const std::byte* const scale = block + value_bytes(kBits);
  const unsigned high = kBits < 16 ? std::to_integer<unsigned>(scale[1]) : 0;
  return block::unit_of<kBits>(high << 8 | std::to_integer<unsigned>(scale[0]));
}

}  // namespace perseus
