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

}  // namespace perseus
