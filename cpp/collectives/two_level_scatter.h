#pragma once

#include "collectives/codec.h"
#include "collectives/party.h"
#include "support/topology.h"
#include "transport/shared_slots.h"

namespace perseus {

// A reduce-scatter in which a host sends each other one only the sums of that one's blocks. A block
// has the same carrier on every host, who reduces it there and sends it to the owner's host. The
// order of the sums is that of TwoLevels, and so are the bits.
class TwoLevelScatter {
 public:
  // `network` is null on a rank that is no carrier. `capacity` is the transport's.
  TwoLevelScatter(SharedSlots& slots, Party* network, const Topology& topology, size_t capacity);

  // As Cells::reduce_scatter(). Only the hop between hosts is compressed.
  void run(const std::vector<Segment>& blocks, const Reduction& reduction);

 private:
  // The same stretch of every block.
  struct Window {
    const std::vector<Segment>& blocks;
    Codec codec;
    Codec hop;  // between hosts, from the type of the partial sums to that of the result
    size_t step;
    size_t index;

    Segment of(int rank) const {
      return stretch_of(blocks[rank], index * step, step, codec.wire_size());
    }
  };

  void reduce_inside_host(const Window& window);
  void sum_into_cell(const Window& window, Segment stretch, std::byte* place);
  void add_transfers(const Window& window);
  void hand_out(const Window& window);

  // Bytes, by `codec`, in what the carrier has of the host's first so many ranks.
  size_t carried(const Window& window, const Codec& codec, int host, int carrier,
                 size_t ranks = SIZE_MAX) const;
  size_t cell(const Window& window, int host, bool is_incoming) const;

  SharedSlots& slots_;
  Party* const network_;
  const Topology& topology_;
  const int carriers_;
  const size_t cell_bytes_;
  size_t largest_host_ = 0;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte> partial_;  // on its way into blocks
};

}  // namespace perseus
