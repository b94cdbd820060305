#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "collectives/collective.h"
#include "collectives/host_group.h"
#include "collectives/network_group.h"
#include "collectives/two_level_scatter.h"
#include "collectives/two_levels.h"
#include "support/topology.h"

namespace perseus {

// Collectives over the whole job, or over a process set. Each lane has its own shared memory and
// transport, so lanes run side by side; on one lane all ranks make the same calls in the same
// order.
class Lane {
 public:
  // `exchanger` is null on a single host.
  Lane(const Topology& topology, SharedSlots slots, std::unique_ptr<Exchanger> exchanger,
       bool two_level);

  Lane(const Lane&) = delete;

  const Topology& topology() const { return topology_; }
  Exchanger::Traffic traffic() const {
    return exchanger_ ? exchanger_->traffic() : Exchanger::Traffic{};
  }

  // `reduction.compression` applies to the hops that `where` selects.
  void allreduce(const Payload& payload, Reduction reduction, Compress where);

  // Rank i owns blocks[i]; afterwards every rank has them all.
  void share(const std::vector<Payload>& blocks);
  void share(std::vector<Segment> blocks);

  // As in Cells. Of the kinds of compression, a reduce-scatter has only blocks.
  void alltoall(std::vector<Segment> sends, std::vector<Segment> receives, size_t longest);
  void reduce_scatter(const std::vector<Segment>& blocks, Reduction reduction);

  // Every rank's message, by rank.
  std::vector<std::string> gather(const std::string& message);
  std::vector<uint64_t> gather(uint64_t number) { return gather(std::vector{number}); }
  // All ranks have equally many numbers.
  std::vector<uint64_t> gather(const std::vector<uint64_t>& numbers);

 private:
  void share_in_two_levels(const std::vector<Payload>& blocks);

  const Topology& topology_;
  std::unique_ptr<Exchanger> exchanger_;
  bool two_level_;
  HostGroup host_;
  std::optional<NetworkGroup> everyone_;
  std::optional<NetworkGroup>
      carriers_;  // the ranks that have this local rank, if every host has one
  std::optional<TwoLevels> two_levels_;
  std::optional<TwoLevelScatter> scatter_;
};

}  // namespace perseus
