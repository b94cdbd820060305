#pragma once

#include <array>

#include "collectives/backoff.h"
#include "collectives/party.h"

namespace perseus {

// An allreduce over the network, with several pieces on their way at once, so that the link has
// work while this rank packs and sums. Piece k goes through begin(), advance() and end(), in the
// order that in_stages() gives on every member.
class Pipeline {
 public:
  static constexpr size_t kDepth = 3;

  // The buffer that a transport needs for pieces of this size, at least.
  static size_t capacity_for(size_t piece_bytes, int members);
  static size_t piece_bytes(size_t capacity, int members);

  // Elements in a piece: the `usual`, unless short ones are asked for. With little under way, TCP's
  // flows among many members stay in step, and a slow link stays full. A long one would not.
  static size_t step_for(const Reduction& reduction, bool is_compressed, int members, size_t usual);

  explicit Pipeline(Party party);

  void allreduce(const Payload& payload, const Reduction& reduction);

  template <typename Begin, typename Advance, typename End>
  static void in_stages(size_t pieces, Begin begin, Advance advance, End end) {
    for (size_t k = 0; k < pieces + 2; ++k) {
      if (k < pieces) begin(k);
      if (k >= 1 && k <= pieces) advance(k - 1);
      if (k >= 2) end(k - 2);
    }
  }

  // For a BlockFormat the payload is in blocks, and so is the piece. It must stay as it is until
  // end() has written the result into it.
  void begin(size_t k, const Payload& payload, Range piece, const Reduction& reduction);
  void advance(size_t k);
  void end(size_t k);

 private:
  // Every member gets all of the piece, or else each reduces a slice. Short slices are relayed, to
  // save messages. All three sum in the order of the members, and so give the same bits.
  enum class Method { Whole, Sliced, Relayed };

  // Each has a region of the transport's buffer: the piece, and then an inbox.
  struct Flight {
    size_t region = 0;
    const Payload* payload = nullptr;
    Range piece = {};
    Reduction reduction{DType::UInt8};
    Backoff::Key key = {};
    Codec codec = {};
    Method method = {};
    Party::Exchange exchange = {};

    size_t offset_of(Range part) const { return region + codec.bytes_for(part.first); }
  };

  void send_own_values(Flight& flight);
  Method method_for(const Flight& flight) const;
  size_t relayed_count(const Flight& flight) const;
  void reduce_by_relays(const Flight& flight);
  void share_own_slice(Flight& flight);
  bool take_result(Flight& flight);
  bool fold(const Flight& flight, Range part);
  const std::byte** sources_of(const Flight& flight, Range part);

  Range part_of(const Flight& flight, int member) const;
  size_t inbox(const Flight& flight, int member) const;

  Party party_;
  size_t piece_bytes_;
  std::array<Flight, kDepth> flights_;
  Backoff backoff_;
  std::vector<const std::byte*> sources_;
};

}  // namespace perseus
