#include "collectives/reduction.h"

#include <algorithm>

namespace perseus {
namespace {

constexpr unsigned kMostDoublings = 6;
constexpr size_t kMostTroubledPieces = 1 << 16;

}  // namespace

Codec Codec::exact(const Reduction& r) {
  return {
      {r.type, r.type, {r.prescale}}, {r.type, r.type, r.postscale, r.op}, {r.type, r.type}, false};
}

Codec Codec::compressed(const Reduction& r) {
  const auto [wire, scale] = *r.compression;
  return {{r.type, wire, {r.prescale * scale}},
          {wire, wire},
          {wire, r.type, {r.postscale.factor, r.postscale.divisor * scale}},
          true};
}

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
  if (troubled_.size() >= kMostTroubledPieces) troubled_.clear();
  History& history = troubled_[key];
  history.was_tried = false;
  history.turns_to_skip = (1u << std::min(history.overflows_in_a_row++, kMostDoublings)) - 1;
}

}  // namespace perseus
