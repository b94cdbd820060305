#include "collectives/payload.h"

#include <cstring>
#include <utility>

#include "support/bell.h"
#include "support/mapping.h"

namespace perseus {
namespace {

bool is_copy(const Recipe& recipe) {
  return recipe.from == recipe.to && recipe.scale.is_identity();
}

}  // namespace

Range slice_of(size_t count, int parts, int index) {
  const size_t each = round_up((count + parts - 1) / parts, kCacheLine);
  const size_t first = std::min(count, each * index);
  return {first, std::min(each, count - first)};
}

Payload Payload::in_blocks() const {
  Payload spread(check_finite_);
  spread.grain_ = block::kValues;
  spread.add(*this);
  return spread;
}

void Payload::add(Segment& segment) {
  if (segment.count == 0) return;
  ends_.push_back(count() + round_up(segment.count, grain_));
  segments_.push_back(&segment);
}

void Payload::add(const Payload& other) {
  for (Segment* segment : other.segments_) add(*segment);
}

void Payload::pack(Range range, const Recipe& recipe, std::byte* buffer) const {
  const bool just_copy = is_copy(recipe) && !check_finite_;
  for_each(range, [&](Segment& segment, Range part, size_t at) {
    const std::byte* const in = segment.in + part.first * size_of(recipe.from);
    std::byte* const packed = buffer + at * size_of(recipe.to);
    if (just_copy) {
      std::memcpy(packed, in, part.count * size_of(recipe.from));
    } else if (!convert(recipe, in, packed, part.count) && check_finite_) {
      // The scale or the cast may be what overflowed.
      segment.in_is_finite &= all_finite(recipe.from, in, part.count);
    }
  });
}

bool Payload::can_stand_in_for_packed(const Recipe& recipe) const {
  return is_copy(recipe) && !check_finite_ && !outputs_overlap(size_of(recipe.from));
}

bool Payload::outputs_overlap(size_t width) const {
  if (segments_.size() < 2) return false;
  std::vector<std::pair<const std::byte*, size_t>> outputs;
  for (const Segment* segment : segments_) {
    outputs.emplace_back(segment->out, segment->count * width);
  }
  std::sort(outputs.begin(), outputs.end());
  const auto overlap = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
  return std::adjacent_find(outputs.begin(), outputs.end(), overlap) != outputs.end();
}

void Payload::unpack(Range range, const Recipe& recipe, const std::byte** buffers, int buffer_count,
                     int own, Stores stores) const {
  const bool just_copy = buffer_count == 1 && is_copy(recipe) && !check_finite_;
  size_t reached = 0;
  for_each(range, [&](Segment& segment, Range part, size_t at) {
    const auto [first, count] = part;
    const size_t onward = at - std::exchange(reached, at);
    if (stores.copy) stores.copy += onward * size_of(recipe.to);
    for (int i = 0; i < buffer_count; ++i) {
      if (i != own) buffers[i] += onward * size_of(recipe.from);
    }
    std::byte* const out = segment.out + first * size_of(recipe.to);
    if (own >= 0) buffers[own] = segment.in + first * size_of(recipe.from);
    const Stores these{stores.copy, stores.bypass_caches && segment.in != segment.out};
    if (just_copy && !these.copy && !(these.bypass_caches && recipe.to == DType::Float32)) {
      std::memmove(out, buffers[0], count * size_of(recipe.to));
    } else if (!combine(recipe, buffers, buffer_count, out, count, these) && check_finite_) {
      segment.out_is_finite = false;
    }
  });
}

void Payload::read(Range range, std::byte* buffer) const {
  for_each(range, [&](Segment& segment, Range part, size_t at) {
    std::memcpy(buffer + at, segment.out + part.first, part.count);
  });
}

void Payload::write(Range range, const std::byte* buffer) const {
  unpack(range, {DType::UInt8, DType::UInt8}, buffer);
}

}  // namespace perseus
