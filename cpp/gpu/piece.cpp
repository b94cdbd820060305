#include "gpu/piece.h"

#include "gpu/kernel_abi.h"
#include "support/mapping.h"

namespace perseus {

std::vector<Piece> cut_into_pieces(const Payload& payload, size_t capacity) {
  capacity -= capacity % kernels::kRunAlignment;
  std::vector<Piece> pieces;
  for (Segment* segment : payload.segments()) {
    for (size_t first = 0; first < segment->count;) {
      if (pieces.empty() || pieces.back().count == capacity ||
          pieces.back().parts.size() == Piece::kMostParts) {
        pieces.emplace_back();
      }
      Piece& piece = pieces.back();
      const size_t count = std::min(segment->count - first, capacity - piece.count);
      piece.parts.push_back({segment, first, count, piece.count});
      piece.count += round_up(count, kernels::kRunAlignment);
      first += count;
    }
  }
  return pieces;
}

std::vector<Piece> cut_side_by_side(const std::vector<Segment*>& blocks, size_t capacity) {
  const size_t step = capacity / blocks.size() / kernels::kRunAlignment * kernels::kRunAlignment;
  std::vector<Piece> pieces;
  size_t longest = 0;
  for (const Segment* block : blocks) longest = std::max(longest, block->count);
  for (size_t first = 0; first < longest; first += step) {
    const size_t share = round_up(std::min(step, longest - first), kernels::kRunAlignment);
    Piece& piece = pieces.emplace_back();
    for (Segment* block : blocks) {
      const size_t count = stretch_of(*block, first, step, 0).count;
      if (count > 0) piece.parts.push_back({block, first, count, piece.count});
      piece.count += share;
    }
  }
  return pieces;
}

}  // namespace perseus
