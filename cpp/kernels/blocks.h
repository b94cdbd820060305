#pragma once

#include "kernels/block_kernel.h"

namespace perseus {

// Floats in blocks of 32 with a scale each, so that none overflows or vanishes whatever their size.
// A block is its values and then its scale. A tensor's last block is filled up with zeros.
class BlockFormat {
 public:
  // `bits` is 16, 8 or 4. All kernels give the same bits, apart from NaN payloads.
  explicit BlockFormat(int bits, const BlockKernel& kernel = block_kernels().back());

  int bits() const { return bits_; }
  size_t bytes_for(size_t count) const {
    return (count + block::kValues - 1) / block::kValues * block_bytes(bits_);
  }

  // These two return whether all floats were finite. `type` computes in FP32.
  bool encode(DType type, const std::byte* in, size_t count, Scale scale, block::Noise noise,
              std::byte* out) const;
  // It sums the sources in their order, from `offset` bytes into each.
  bool decode(const std::byte* const* sources, int source_count, size_t offset, Scale scale,
              DType type, std::byte* out, size_t count) const;
  // Encodes that sum. `out` may be a source.
  void recode(const std::byte* const* sources, int source_count, size_t offset, block::Noise noise,
              std::byte* out, size_t count) const;

 private:
  int bits_;
  BlockKernel::Functions run_;
};

}  // namespace perseus
