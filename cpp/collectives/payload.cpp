#include "collectives/payload.h"

#include <cstring>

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

void Payload::add(Segment& segment) {
  if (segment.count == 0) return;
  ends_.push_back(count() + segment.count);
  segments_.push_back(&segment);
}

void Payload::add(const Payload& other) {
  for (Segment* segment : other.segments_) add(*segment);
}

// Calls visit(segment, first element within it, elements) for each piece of the range.
template <typename Visit>
void Payload::for_each(Range range, Visit visit) const {
  size_t index = std::upper_bound(ends_.begin(), ends_.end(), range.first) - ends_.begin();
  for (size_t at = range.first, end = at + range.count; at < end; ++index) {
    Segment& segment = *segments_[index];
    const size_t count = std::min(end, ends_[index]) - at;
    visit(segment, at - (ends_[index] - segment.count), count);
    at += count;
  }
}

void Payload::pack(Range range, const Recipe& recipe, std::byte* buffer) const {
  const bool just_copy = is_copy(recipe) && !check_finite_;
  for_each(range, [&](Segment& segment, size_t first, size_t count) {
    const std::byte* const in = segment.in + first * size_of(recipe.from);
    if (just_copy) {
      std::memcpy(buffer, in, count * size_of(recipe.from));
    } else if (!convert(recipe, in, buffer, count) && check_finite_) {
      // The scale or the cast may be what overflowed.
      segment.in_is_finite &= all_finite(recipe.from, in, count);
    }
    buffer += count * size_of(recipe.to);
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
  for_each(range, [&](Segment& segment, size_t first, size_t count) {
    std::byte* const out = segment.out + first * size_of(recipe.to);
    if (own >= 0) buffers[own] = segment.in + first * size_of(recipe.from);
    const Stores these{stores.copy, stores.bypass_caches && segment.in != segment.out};
    if (just_copy && !these.copy && !(these.bypass_caches && recipe.to == DType::Float32)) {
      std::memmove(out, buffers[0], count * size_of(recipe.to));
    } else if (!combine(recipe, buffers, buffer_count, out, count, these) && check_finite_) {
      segment.out_is_finite = false;
    }
    if (stores.copy) stores.copy += count * size_of(recipe.to);
    for (int i = 0; i < buffer_count; ++i) buffers[i] += count * size_of(recipe.from);
  });
}

void Payload::read(Range range, std::byte* buffer) const {
  for_each(range, [&](Segment& segment, size_t first, size_t count) {
    std::memcpy(buffer, segment.out + first, count);
    buffer += count;
  });
}

void Payload::write(Range range, const std::byte* buffer) const {
  unpack(range, {DType::UInt8, DType::UInt8}, buffer);
}

}  // namespace perseus
