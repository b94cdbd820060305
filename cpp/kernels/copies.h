#pragma once

#include <cstddef>
#include <vector>

namespace perseus {

// Two pieces of memory of one size.
struct PiecePair {
  char* first;
  char* second;
  size_t size;
};

// Exchanges the bytes of each pair.
void swap_pieces(const std::vector<PiecePair>& pairs);

// Copies each first piece to its second, past the caches, since a backup is seldom read. Returns
// false, and copies nothing, if two of the first pieces overlap.
bool back_up_pieces(std::vector<PiecePair> pairs);

}  // namespace perseus
