#pragma once

#include <atomic>
#include <vector>

#include "negotiation/board.h"

namespace perseus {

// Negotiates and moves a small message in one step, among ranks of one host that come to it at the
// same moment. As in MPI's eager protocol, the data travels with its signature.
//
// Each rank fills its parcel and adds one to a shared count. The round is made when the count has
// all ranks. Until then a rank may take its arrival back, and post a ticket instead. So either all
// ranks see a round, or none does. Two sets of parcels alternate, as in SharedSlots.
class EagerExchange {
 public:
  static size_t bytes_needed(int ranks);

  EagerExchange(std::byte* memory, int rank, int ranks, const Board& board);

  size_t capacity() const { return capacity_; }

  // Waits for some microseconds at most. Returns the ranks' data, which stays until the next call,
  // or null unless they have all come with this signature.
  const std::byte* const* exchange(uint64_t signature, const std::byte* data, size_t bytes);

 private:
  std::byte* parcel(int rank) const;
  bool meet();

  std::atomic<uint64_t>& arrivals_;
  std::byte* const parcels_;
  const int rank_;
  const int ranks_;
  const size_t capacity_;
  const Board& board_;
  uint64_t rounds_ = 0;
  std::vector<const std::byte*> sources_;
};

}  // namespace perseus
