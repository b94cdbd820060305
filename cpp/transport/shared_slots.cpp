#include "transport/shared_slots.h"

#include "support/escape.h"
#include "support/mapping.h"

namespace perseus {

size_t SharedSlots::bytes_needed(int ranks, size_t slot_bytes) {
  return kAlignment + round_up(2 * ranks * slot_bytes, kAlignment);
}

SharedSlots::SharedSlots(std::byte* memory, int rank, int ranks, size_t slot_bytes, Duration spin,
                         const Health& health)
    : header_(*reinterpret_cast<Header*>(memory)),
      slots_(memory + kAlignment),
      rank_(rank),
      ranks_(ranks),
      slot_bytes_(slot_bytes),
      spin_(spin),
      health_(health) {
  size_t chosen = 0;
  if (!header_.slot_bytes.compare_exchange_strong(chosen, slot_bytes)) slot_bytes_ = chosen;
}

bool SharedSlots::meet(bool ok) {
  const uint64_t meeting = ++meetings_;
  auto& objection = header_.objection[meeting & 1];
  if (!ok) objection.store(meeting);
  const uint32_t seen = header_.all_arrived.peek();
  if (header_.arrivals.fetch_add(1) + 1 == meeting * ranks_) {
    header_.all_arrived.ring();
  } else {
    for (Duration stalled{}; !header_.all_arrived.wait(seen, spin_, kWatchInterval);) {
      health_.check();
      Escape::check(stalled += kWatchInterval);
    }
  }
  return objection.load() != meeting;
}

}  // namespace perseus
