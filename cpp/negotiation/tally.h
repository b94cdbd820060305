#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "negotiation/ticket.h"

namespace perseus {

// Counts tickets by key, and queues a key as ready when all its voters have handed one in. The
// voters are the ranks of a host, or the hosts of the job.
//
// It is a view of zeroed memory with no pointers in it, so that processes can share it; the caller
// does the locking. Rows are reused newest first, so names that never repeat cost no memory.
class Tally {
 public:
  static size_t bytes_needed(int voters);

  // The field of a ticket that says how many votes it needs, if not all.
  using Quorum = uint16_t Ticket::*;

  Tally(std::byte* memory, int voters, Quorum quorum);

  void add(const Ticket& ticket);

  bool has_ready() const { return header_.first_ready != kNone; }
  // Whether an operation has some of its votes. Events do not count: theirs may stay for ever.
  bool has_incomplete() const { return header_.incomplete > 0; }

  // Appends the ready tickets to `out`, in the order in which they became ready.
  void take_ready(std::vector<Ticket>& out, size_t most = SIZE_MAX);

 private:
  using Index = uint32_t;
  static constexpr Index kNone = 0;
  static constexpr size_t kChains = 1 << 14;

  struct Row {
    Ticket ticket;
    int votes;
    Index next;  // in its hash chain, the ready queue or the free list
  };

  struct alignas(Row) Header {  // the rows follow it
    Index first_ready;
    Index last_ready;
    Index first_free;
    Index highest_used;
    uint32_t incomplete;
    Index chains[kChains];
  };

  Index allocate(const Ticket& ticket);
  void make_ready(Index index);

  Header& header_;
  Row* rows_;
  int voters_;
  Quorum quorum_;
};

}  // namespace perseus
