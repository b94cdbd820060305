#include "kernels/blocks.h"

#include <algorithm>
#include <cstring>

#include "kernels/subnormals.h"
#include "kernels/variants.h"

namespace perseus {
namespace {

// Other types than FP32, a last block and a sum pass through this, which stays in the L1 cache.
struct Stage {
  static constexpr size_t kCount = 1024;

  // Calls visit(first element, elements, blocks) for each stageful.
  template <typename Visit>
  static void for_each(size_t first, size_t end, Visit visit) {
    for (; first < end; first += kCount) {
      const size_t count = std::min(kCount, end - first);
      visit(first, count, (count + block::kValues - 1) / block::kValues);
    }
  }

  alignas(64) std::byte floats[kCount * sizeof(float)];
};

}  // namespace

const std::vector<BlockKernel>& block_kernels() {
  static const auto* const kernels = [] {  // never destroyed, as a lane may outlive main()
    auto* const all = new std::vector<BlockKernel>(find_vector_block_kernels());
    all->insert(all->begin(), kPortableBlocks);
    return all;
  }();
  return *kernels;
}

BlockFormat::BlockFormat(int bits, const BlockKernel& kernel)
    : bits_(bits), run_(kernel.of(bits)) {}

bool BlockFormat::encode(DType type, const std::byte* in, size_t count, Scale scale,
                         block::Noise noise, std::byte* out) const {
  const KeepSubnormals on_any_thread;
  const size_t direct = type == DType::Float32 && scale.is_identity() ? count / block::kValues : 0;
  bool finite = run_.encode(in, direct, noise, out);
  Stage stage;
  Stage::for_each(direct * block::kValues, count, [&](size_t first, size_t some, size_t blocks) {
    convert({type, DType::Float32, scale}, in + first * size_of(type), stage.floats, some);
    std::memset(stage.floats + some * sizeof(float), 0,
                (blocks * block::kValues - some) * sizeof(float));
    finite &=
        run_.encode(stage.floats, blocks, noise + first / block::kValues, out + bytes_for(first));
  });
  return finite;
}

bool BlockFormat::decode(const std::byte* const* sources, int source_count, size_t offset,
                         Scale scale, DType type, std::byte* out, size_t count) const {
  const KeepSubnormals on_any_thread;
  const size_t direct = type == DType::Float32 ? count / block::kValues : 0;
  bool finite = run_.decode(sources, source_count, offset, simplified(scale), out, direct);
  Stage stage;
  Stage::for_each(direct * block::kValues, count, [&](size_t first, size_t some, size_t blocks) {
    run_.decode(sources, source_count, offset + bytes_for(first), {}, stage.floats, blocks);
    finite &=
        convert({DType::Float32, type, scale}, stage.floats, out + first * size_of(type), some);
  });
  return finite;
}

void BlockFormat::recode(const std::byte* const* sources, int source_count, size_t offset,
                         block::Noise noise, std::byte* out, size_t count) const {
  const KeepSubnormals on_any_thread;
  Stage stage;
  Stage::for_each(0, count, [&](size_t first, size_t, size_t blocks) {
    run_.decode(sources, source_count, offset + bytes_for(first), {}, stage.floats, blocks);
    run_.encode(stage.floats, blocks, noise + first / block::kValues, out + bytes_for(first));
  });
}

}  // namespace perseus
