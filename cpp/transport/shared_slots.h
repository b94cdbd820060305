#pragma once

#include <atomic>
#include <cstddef>

#include "support/bell.h"
#include "support/health.h"

namespace perseus {

// One lane's shared memory inside a host: two sets of slots, with a slot for each rank.
//
// Work goes in phases. Ranks write to the outgoing set, then flip(), after which that set is the
// incoming one and anyone may read it. One wait a phase is enough: a set is written again two
// flips later, and nobody arrives at the flip in between before it has finished reading.
class SharedSlots {
 public:
  static size_t bytes_needed(int ranks, size_t slot_bytes);

  SharedSlots(std::byte* memory, int rank, int ranks, size_t slot_bytes, Duration spin,
              const Health& health);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  size_t slot_bytes() const { return slot_bytes_; }

  std::byte* outgoing(int rank) const { return slot(phase_, rank); }
  const std::byte* incoming(int rank) const { return slot(phase_ - 1, rank); }

  // Waits for all ranks, and returns whether every one of them passed `ok`.
  bool flip(bool ok = true);

 private:
  struct Header {
    std::atomic<uint64_t> arrivals;
    std::atomic<uint64_t> objection[2];  // the last phase of each parity that someone was not ok in
    alignas(kCacheLine) Bell all_arrived;
  };

  // Two ranks swap slots each time, so that each writes to lines that its last read has cached.
  std::byte* slot(uint64_t phase, int rank) const {
    if (ranks_ == 2) rank ^= static_cast<int>((phase >> 1) & 1);
    return slots_ + ((phase & 1) * ranks_ + rank) * slot_bytes_;
  }

  Header& header_;
  std::byte* slots_;
  int rank_;
  int ranks_;
  size_t slot_bytes_;
  Duration spin_;
  const Health& health_;
  uint64_t phase_ = 1;
};

}  // namespace perseus
