#include "negotiation/eager.h"

#include <algorithm>
#include <cstring>

#include "support/mapping.h"

namespace perseus {
namespace {

// What a rank reads of the others' parcels. Beyond this, reducing in slices is worth a ticket.
constexpr size_t kMostEagerBytes = 128 << 10;
// A few times what a ticket costs. The caller holds its locks meanwhile.
constexpr Duration kEagerPatience = std::chrono::microseconds(20);
constexpr int kSpinsForEachClock = 32;

size_t capacity_among(int ranks) {
  return kMostEagerBytes / std::max(ranks - 1, 1) / kCacheLine * kCacheLine;
}

}  // namespace

size_t EagerExchange::bytes_needed(int ranks) {
  return kAlignment + round_up(2 * ranks * (kCacheLine + capacity_among(ranks)), kAlignment);
}

EagerExchange::EagerExchange(std::byte* memory, int rank, int ranks, const Board& board)
    : arrivals_(*reinterpret_cast<std::atomic<uint64_t>*>(memory)),
      parcels_(memory + kAlignment),
      rank_(rank),
      ranks_(ranks),
      capacity_(capacity_among(ranks)),
      board_(board),
      sources_(ranks) {}

// The ranks move on by one place each time, and so write to cache lines which they have read last.
std::byte* EagerExchange::parcel(int rank) const {
  const size_t place = (rank + rounds_ / 2) % ranks_;
  return parcels_ + (rounds_ % 2 * ranks_ + place) * (kCacheLine + capacity_);
}

const std::byte* const* EagerExchange::exchange(uint64_t signature, const std::byte* data,
                                                size_t bytes) {
  const size_t offset = sizeof signature + bytes <= kCacheLine ? sizeof signature : kCacheLine;
  std::byte* const own = parcel(rank_);
  std::memcpy(own, &signature, sizeof signature);
  std::memcpy(own + offset, data, bytes);
  if (!meet()) return nullptr;
  bool all_agree = true;
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::byte* const each = parcel(rank);
    all_agree &= std::memcmp(each, &signature, sizeof signature) == 0;
    sources_[rank] = each + offset;
  }
  sources_[rank_] = data;  // the others are taking the parcel's cache lines away
  ++rounds_;
  return all_agree ? sources_.data() : nullptr;
}

bool EagerExchange::meet() {
  const uint64_t complete = (rounds_ + 1) * ranks_;
  uint64_t count = arrivals_.fetch_add(1) + 1;
  Clock::time_point until;
  for (int spins = 1; count < complete && board_.is_quiet(); ++spins) {
    if (spins % kSpinsForEachClock == 0) {
      const auto now = Clock::now();
      if (spins == kSpinsForEachClock) until = now + kEagerPatience;
      if (now >= until) break;
    }
    relax();
    count = arrivals_.load();
  }
  while (count < complete) {
    if (arrivals_.compare_exchange_weak(count, count - 1)) return false;
  }
  return true;
}

}  // namespace perseus
