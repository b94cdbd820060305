#pragma once

#include <map>
#include <utility>

#include "collectives/codec.h"

namespace perseus {

// Sends each piece of a reduction compressed where that is asked for, and again in full if the
// compressed sum was not finite. The originals are intact until a sum is accepted, and all ranks
// see the same sum, so they take the same turn with no further negotiation. A piece that keeps
// overflowing skips the first attempt for ever longer.
class Backoff {
 public:
  using Key = std::pair<uint64_t, size_t>;  // the reduction's identity, and the piece

  // attempt(codec) reduces the piece, or returns false and leaves it alone if its sum overflows.
  template <typename Attempt>
  void reduce(const Reduction& reduction, size_t piece, Attempt attempt) {
    const Key key{reduction.identity, piece};
    if (attempt(first_codec(reduction, key))) return;
    note_overflow(key);
    attempt(Codec::exact(reduction));
  }

  Codec first_codec(const Reduction& reduction, const Key& key) {
    const bool compresses = reduction.compression && should_compress(key);
    return compresses ? Codec::compressed(reduction) : Codec::exact(reduction);
  }

  // An attempt counts as having fitted unless an overflow is noted before the next one.
  bool should_compress(const Key& key);
  void note_overflow(const Key& key);

 private:
  struct History {
    unsigned overflows_in_a_row = 0;
    unsigned turns_to_skip = 0;
    bool was_tried = false;
  };

  std::map<Key, History> troubled_;
};

}  // namespace perseus
