#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "kernels/block_math.h"
#include "kernels/combine.h"

namespace perseus {

// A dense run of elements, usually one tensor. `in` may equal `out`.
struct Segment {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  size_t count = 0;
  block::Noise noise = 0;  // of its first block. Ranks need not agree on it.
  // Filled in by a payload that checks.
  bool in_is_finite = true;
  bool out_is_finite = true;

  block::Noise noise_at(size_t first) const { return noise + first / block::kValues; }
};

struct Range {
  size_t first;
  size_t count;
};

// What is left of a segment from `first` on, up to `limit` elements of `width` bytes.
inline Segment stretch_of(const Segment& segment, size_t first, size_t limit, size_t width = 1) {
  if (first >= segment.count) return {};
  return {segment.in ? segment.in + first * width : nullptr,
          segment.out ? segment.out + first * width : nullptr,
          std::min(limit, segment.count - first), segment.noise_at(first)};
}

inline size_t longest_of(const std::vector<Segment>& segments) {
  size_t longest = 0;
  for (const Segment& segment : segments) longest = std::max(longest, segment.count);
  return longest;
}

// Part `index` of `count` elements cut into `parts`, at cache-line boundaries for any type.
Range slice_of(size_t count, int parts, int index);

// Segments seen as one array. This is all there is to tensor fusion: collectives pack a range
// straight from the tensors into their own buffers, so there is no fusion buffer in between.
class Payload {
 public:
  explicit Payload(bool check_finite = false) : check_finite_(check_finite) {}
  explicit Payload(Segment& only) : Payload() { add(only); }

  // The same, with gaps such that each segment begins a block. They count as elements.
  Payload in_blocks() const;

  void add(Segment& segment);
  void add(const Payload& other);
  size_t count() const { return ends_.empty() ? 0 : ends_.back(); }
  const std::vector<Segment*>& segments() const { return segments_; }
  bool checks_finite() const { return check_finite_; }
  // As those of tied weights do. An element has `width` bytes.
  bool outputs_overlap(size_t width) const;

  // Converts the inputs in `range` into `buffer`.
  void pack(Range range, const Recipe& recipe, std::byte* buffer) const;
  // Whether the inputs are what pack() would give, and stay so while other outputs are written.
  bool can_stand_in_for_packed(const Recipe& recipe) const;
  // Combines buffers, which each hold `range`, into the outputs. Moves `buffers` along.
  // The inputs stand in for the buffer with the index `own`, unless that is negative. A segment
  // that is reduced in place is in the caches already, and does not bypass them.
  void unpack(Range range, const Recipe& recipe, const std::byte** buffers, int buffer_count,
              int own, Stores stores = {}) const;
  void unpack(Range range, const Recipe& recipe, const std::byte* buffer) const {
    unpack(range, recipe, &buffer, 1, -1);
  }

  // For payloads of plain bytes, which live in the outputs alone.
  void read(Range range, std::byte* buffer) const;
  void write(Range range, const std::byte* buffer) const;

  // What is left of the payload from `first` on, up to `limit` elements.
  Range window(size_t first, size_t limit) const {
    return {first, first < count() ? std::min(limit, count() - first) : 0};
  }

  // Calls visit(segment, its part of the range, where that begins in the range). A range must not
  // begin in a gap.
  template <typename Visit>
  void for_each(Range range, Visit visit) const {
    size_t index = std::upper_bound(ends_.begin(), ends_.end(), range.first) - ends_.begin();
    for (size_t at = 0; at < range.count; at = ends_[index++] - range.first) {
      Segment& segment = *segments_[index];
      const size_t first = range.first + at - (index > 0 ? ends_[index - 1] : 0);
      visit(segment, Range{first, std::min(segment.count - first, range.count - at)}, at);
    }
  }

 private:
  bool check_finite_;
  size_t grain_ = 1;
  std::vector<Segment*> segments_;
  std::vector<size_t> ends_;
};

}  // namespace perseus
