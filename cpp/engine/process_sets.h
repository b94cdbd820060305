#pragma once

#include <deque>
#include <map>

#include "engine/operation.h"
#include "engine/options.h"

namespace perseus {

// How the ranks of a process set reach each other.
struct SetWiring {
  std::shared_ptr<Mapping> memory;  // of MemoryLayout::lane_bytes, zeroed, shared inside each host
  int tag;  // from 1 to 32767, and on no other set that has two of these ranks

  // Its allreduces of host memory run as they are submitted, with no negotiation. The callers see
  // to it that all ranks submit the same ones in one order, or else fail the job. A job has one
  // such set at most, and never removes it.
  bool replays = false;

  // Unless 0, a set that has all of these ranks. The new one is a part of it, and goes with it.
  uint32_t whole = 0;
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

  // The whole job has several lanes instead.
  std::shared_ptr<Mapping> memory;
  std::optional<Lane> lane;

  uint64_t unnamed_count = 0;
  size_t running = 0;  // operations that are decided and not finished
  bool is_leaving = false;
  bool replays = false;
  uint32_t whole = 0;  // see SetWiring
};

// The process sets that this rank is in, the whole job among them, and all their lanes. Calls need
// the engine's lock, unless they say otherwise.
class ProcessSets {
 public:
  ProcessSets(const Topology& topology, const Options& options, const Wiring& wiring, Watch& watch);

  // Needs no lock.
  std::unique_ptr<ProcessSet> make(uint32_t id, const std::vector<int>& ranks,
                                   const SetWiring& wiring) const;
  // Throws std::invalid_argument for a part of a set that is not open.
  void add(std::unique_ptr<ProcessSet> set);
  std::unique_ptr<ProcessSet> remove(uint32_t id);

  bool contains(uint32_t id) const { return sets_.count(id) > 0; }
  ProcessSet& at(uint32_t id) { return *sets_.at(id); }

  // A set is open until it is leaving. For any other id, one of these returns null, and one throws
  // std::invalid_argument.
  ProcessSet* find_open(uint32_t id);
  ProcessSet& require_open(uint32_t id);
  std::vector<uint32_t> open_ids() const;
  // The set and its parts. Empty if this rank is not in it.
  std::vector<uint32_t> with_parts(uint32_t id) const;

  // `index` counts only for the whole job.
  Lane& lane(uint32_t set, uint64_t index) { return set == 0 ? job_lanes_[index] : *at(set).lane; }

 private:
  SharedSlots slots_at(std::byte* memory, const Topology& ranks) const;
  std::unique_ptr<Exchanger> connect(const Topology& ranks, int tag) const;

  const Topology& topology_;
  const MemoryLayout layout_;
  const Duration spin_;
  const bool two_level_;
  Network* const network_;
  Watch& watch_;
  std::deque<Lane> job_lanes_;
  std::map<uint32_t, std::unique_ptr<ProcessSet>> sets_;
};

}  // namespace perseus
