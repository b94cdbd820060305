#pragma once

#include <vector>

#include "collectives/backoff.h"
#include "collectives/cells.h"
#include "transport/shared_slots.h"

namespace perseus {

// Collectives among the ranks of one host, through shared memory, one slot-sized chunk at a time.
class HostGroup final : public Cells {
 public:
  explicit HostGroup(SharedSlots slots);

  SharedSlots& slots() { return slots_; }

  void allreduce(const Payload& payload, const Reduction& reduction);

  // Rank i of the host owns blocks[i]; afterwards every rank has them all.
  void share(const std::vector<Payload>& blocks);

 private:
  int own_index() const override { return slots_.rank(); }
  size_t cell_bytes() const override {
    return slots_.slot_bytes() / slots_.ranks() / kCacheLine * kCacheLine;
  }
  std::byte* cell_to(int rank) override {
    return slots_.outgoing(own_index()) + rank * cell_bytes();
  }
  void swap_cells(const Lengths&, const Lengths&) override { slots_.flip(); }
  const std::byte* cell_from(int rank) override {
    return slots_.incoming(rank) + own_index() * cell_bytes();
  }

  void reduce_whole(const Payload& payload, Range chunk, const Codec& codec, bool direct);
  bool reduce_in_slices(const Payload& payload, Range chunk, const Codec& codec);
  void reduce_directly(const Payload& payload, Range chunk, const Codec& codec);
  void collect(const Payload& payload, Range chunk, const Codec& codec, int owner);
  std::byte* results_of(int owner) const;
  const std::byte** incoming_at(size_t offset);

  SharedSlots slots_;
  Backoff backoff_;
  bool bypasses_caches_ = false;  // the allreduce that is running
  std::vector<const std::byte*> sources_;
};

}  // namespace perseus
