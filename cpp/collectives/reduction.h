#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "kernels/combine.h"

namespace perseus {

// Sums of FP32 values that travel in 16 bits, multiplied by `scale` against underflow.
struct Compression {
  DType wire;
  double scale;
};

// What an allreduce computes over one group of ranks.
struct Reduction {
  DType type;
  ReduceOp op = ReduceOp::Sum;
  double prescale = 1;
  Scale postscale = {};
  std::optional<Compression> compression = {};
  uint64_t identity = 0;          // the same on all ranks and in every step; keys the Backoff
  bool is_flat = false;           // even in a job of two levels
  bool has_short_pieces = false;  // see Pipeline::step_for()
  bool is_native = false;         // NCCL may use its own arithmetic: ncclAvg, and sums in 16 bits
};

// The three kernel calls of a reduction: tensor to wire, wires to result, result to tensor.
struct Codec {
  Recipe pack;
  Recipe reduce;
  Recipe unpack;
  bool lossy;  // a result that is not finite may then be an overflow of the wire format

  static Codec exact(const Reduction& reduction);
  static Codec compressed(const Reduction& reduction);

  size_t wire_size() const { return size_of(pack.to); }
};

// Sends each piece of a reduction compressed where that is asked for, and again in full if the
// compressed sum was not finite. The originals are intact until a sum is accepted, and all ranks
// see the same sum, so they take the same turn with no further negotiation. A piece that keeps
// overflowing skips the first attempt for ever longer.
class Backoff {
 public:
  using Key = std::pair<uint64_t, size_t>;  // the reduction's identity, and the piece

  // attempt(codec) reduces the piece, or returns false and leaves it alone if a lossy sum
  // overflows.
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
