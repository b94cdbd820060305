#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "collectives/collective.h"
#include "collectives/host_group.h"
#include "collectives/network_group.h"
#include "support/topology.h"

namespace perseus {

// Collectives over the whole job. Each lane has its own shared memory and transport, so lanes run
// side by side; on one lane all ranks make the same calls in the same order.
class Lane {
 public:
  // `transport` is null on a single host.
  Lane(const Topology& topology, SharedSlots slots, std::shared_ptr<Transport> transport,
       bool two_level);

  // `reduction.compression` applies to the hops that `where` selects.
  void allreduce(const Payload& payload, Reduction reduction, Compress where);

  // Rank i owns blocks[i]; afterwards every rank has them all.
  void share(const std::vector<Payload>& blocks);
  void share(std::vector<Segment> blocks);

  // Every rank's message, by rank.
  std::vector<std::string> gather(const std::string& message);
  std::vector<uint64_t> gather(uint64_t number);

  void abort();

 private:
  void share_in_two_levels(const std::vector<Payload>& blocks);

  const Topology& topology_;
  std::shared_ptr<Transport> transport_;
  bool two_level_;
  HostGroup host_;
  // Flat: all ranks. Two levels: the ranks that have this local rank, if every host has one.
  std::optional<NetworkGroup> network_;
};

}  // namespace perseus
