#pragma once

#include "engine/operation.h"
#include "support/mapping.h"

namespace perseus {

// How the ranks of a process set reach each other.
struct SetWiring {
  std::shared_ptr<Mapping> memory;       // of Layout::lane_bytes, zeroed, shared inside each host
  std::shared_ptr<Transport> transport;  // to the ranks of the job; null if it has one host

  // Its allreduces of host memory run as they are submitted, with no agreement. The callers see to
  // it that all ranks submit the same ones in one order, or else fail the job. A job has one such
  // set at most, and never removes it.
  bool replays = false;
};

// Some ranks, this one among them, that run collectives by themselves. All sets share the board and
// its log, so operations have one order across sets, which NCCL needs.
struct ProcessSet {
  ProcessSet(uint32_t number, Topology ranks) : id(number), topology(std::move(ranks)) {}

  // Has the ticket wait for this set's ranks alone.
  Ticket addressed(Ticket ticket) const {
    if (id == 0) return ticket;
    ticket.ranks_needed = static_cast<uint16_t>(topology.local_size());
    ticket.hosts_needed = static_cast<uint16_t>(topology.host_count());
    return ticket;
  }

  const uint32_t id;  // 0 is the whole job. No id is used twice.
  const Topology topology;

  // The whole job uses the engine's lanes instead.
  std::shared_ptr<Mapping> memory;
  std::optional<Lane> lane;

  uint64_t unnamed_count = 0;
  size_t running = 0;  // operations that are decided and not finished
  bool is_leaving = false;
  bool replays = false;
};

}  // namespace perseus
