#pragma once

#include <vector>

#include "collectives/payload.h"

namespace perseus {

// As much of a payload as one buffer holds. The cuts follow from the lengths of the segments alone,
// so they are the same on all ranks.
struct Piece {
  static constexpr size_t kMostParts = 4096;

  struct Part {
    Segment* segment;
    size_t first;
    size_t count;
    size_t offset;  // in the buffer; aligned for 16-byte accesses
  };

  std::vector<Part> parts;
  size_t count = 0;  // elements in the buffer, with the gaps
};

std::vector<Piece> cut_into_pieces(const Payload& payload, size_t capacity);

// Each piece has the same stretch of every block, in equal shares of the buffer.
std::vector<Piece> cut_side_by_side(const std::vector<Segment*>& blocks, size_t capacity);

}  // namespace perseus
