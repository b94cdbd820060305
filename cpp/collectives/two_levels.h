#pragma once

#include "collectives/pipeline.h"
#include "support/topology.h"
#include "transport/shared_slots.h"

namespace perseus {

// An allreduce in which a byte leaves a host once. The carriers are the first ranks of each host,
// as many as the smallest has. Some or all of them own a slice of a chunk: they reduce it inside
// the host, and then with their counterparts on the other hosts. The hops inside the host happen
// while other chunks are on the network.
class TwoLevels {
 public:
  // `network` is null on a rank that is no carrier. `capacity` is the transport's.
  TwoLevels(SharedSlots& slots, Pipeline* network, const Topology& topology, size_t capacity);

  // `reduction.compression` is for the hop inside the host. The payload is in blocks if the other
  // is.
  void allreduce(const Payload& payload, const Reduction& reduction,
                 std::optional<Compression> between_hosts);

 private:
  struct Chunk {
    Range range = {};
    Codec codec = {};
    int owners = 0;  // of its slices: so many carriers, in a circle from the first
    int first_owner = 0;
    Range own = {};   // this rank's slice
    DType type = {};  // of the partial result
    std::vector<std::byte> memory;
    std::vector<Segment> segments;
    Payload partial;
  };

  void begin(size_t k, const Payload& payload, Reduction hop);
  Range slice_of_carrier(const Chunk& chunk, int carrier) const;
  void advance(size_t k);
  bool end(size_t k, const Payload& payload);

  SharedSlots& slots_;
  Pipeline* network_;
  int hosts_;
  int carriers_;
  size_t piece_bytes_;
  std::array<Chunk, Pipeline::kDepth> chunks_;
  Backoff backoff_;
  std::vector<const std::byte*> sources_;
};

}  // namespace perseus
