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
// flips later, and nobody arrives at the flip in between before it has finished reading. Ranks
// that change the incoming set in place meet() before they read each other's changes.
class SharedSlots {
 public:
  static size_t bytes_needed(int ranks, size_t slot_bytes);

  // All ranks use the `slot_bytes` of the first one to get here. The memory must suffice for any.
  SharedSlots(std::byte* memory, int rank, int ranks, size_t slot_bytes, Duration spin,
              const Health& health);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  size_t slot_bytes() const { return slot_bytes_; }
  uint64_t flips() const { return flips_; }

  std::byte* outgoing(int rank) const { return slot(flips_, rank); }
  std::byte* incoming(int rank) const { return slot(flips_ + 1, rank); }

  // Waits for all ranks, and returns whether every one of them passed `ok`.
  bool meet(bool ok = true);
  bool flip(bool ok = true) {
    ok = meet(ok);
    ++flips_;
    return ok;
  }

 private:
  struct Header {
    std::atomic<uint64_t> arrivals;
    std::atomic<uint64_t> objection[2];  // the last meeting of each parity that had one
    std::atomic<size_t> slot_bytes;
    alignas(kCacheLine) Bell all_arrived;
  };

  std::byte* slot(uint64_t set, int rank) const {
    return slots_ + ((set & 1) * ranks_ + rank) * slot_bytes_;
  }

  Header& header_;
  std::byte* slots_;
  int rank_;
  int ranks_;
  size_t slot_bytes_;
  Duration spin_;
  const Health& health_;
  uint64_t meetings_ = 0;
  uint64_t flips_ = 0;
};

}  // namespace perseus
