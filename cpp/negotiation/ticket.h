#pragma once

#include <cstddef>
#include <cstdint>

namespace perseus {

// The most operations that one rank may have waiting for negotiation.
constexpr size_t kMostPending = 1 << 16;

// All that negotiation knows of an operation. Names and shapes never travel unless ranks disagree.
struct Ticket {
  enum Flag : uint32_t {
    kMismatch = 1 << 0,    // signatures differed
    kWithdrawn = 1 << 1,   // some rank called the operation off
    kImmediate = 1 << 2,   // needs nobody else's consent
    kSupersedes = 1 << 3,  // the signature is a version: only tickets of the newest one count
    kEndOfBatch = 1 << 4,  // set in the log, on the last decision of a batch
  };

  // The engine's own events have keys that no name hashes to.
  enum Event : uint64_t {
    kStall,
    kLeave,
    kDrained,
    kGpuStall,
    kJoin,
    kReplays,
    kSeveralGpus,
    kEventCount
  };
  // The signature of kLeave is the rank, and this bit if an exception ended its program.
  static constexpr uint64_t kHasRaised = uint64_t{1} << 32;

  uint64_t key;        // hash of the name
  uint64_t signature;  // hash of everything that must be equal on all ranks
  uint32_t flags;

  // For a process set: how many of its ranks the sender's host has, and how many hosts have any.
  // 0 means all.
  uint16_t ranks_needed = 0;
  uint16_t hosts_needed = 0;

  bool is_for_one_host() const { return hosts_needed == 1; }
};

}  // namespace perseus
