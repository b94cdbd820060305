#include "collectives/backoff.h"

#include <algorithm>

#include "support/meter.h"

namespace perseus {
namespace {

constexpr unsigned kMostDoublings = 6;
constexpr size_t kMostTroubledPieces = 1 << 16;

}  // namespace

bool Backoff::should_compress(const Key& key) {
  const auto found = troubled_.find(key);
  if (found == troubled_.end()) return true;
  History& history = found->second;
  if (history.turns_to_skip > 0) {
    --history.turns_to_skip;
    return false;
  }
  if (std::exchange(history.was_tried, true)) troubled_.erase(found);
  return true;
}

void Backoff::note_overflow(const Key& key) {
  ++meter().resends;
  if (troubled_.size() >= kMostTroubledPieces) troubled_.clear();
  History& history = troubled_[key];
  history.was_tried = false;
  history.turns_to_skip = (1u << std::min(history.overflows_in_a_row++, kMostDoublings)) - 1;
}

}  // namespace perseus
