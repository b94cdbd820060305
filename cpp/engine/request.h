#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "collectives/adasum.h"
#include "gpu/place.h"

namespace perseus {

// Memory with which a rank that has joined takes part in an operation.
struct Filler {
  std::shared_ptr<std::byte> memory;
  std::optional<GpuPlace> gpu = {};
};
// Gives `count` elements that leave the result of `op` as it is. Called on any thread.
using FillerSource = std::function<Filler(DType type, ReduceOp op, size_t count, bool on_gpu)>;

// The requests that a rank has launched in program order, with no ticket.
struct ProgramOrder {
  uint64_t count = 0;
  uint64_t digest = 0;  // equal on ranks that have launched the same ones
};

// The line of the program that has asked for something.
struct CallSite {
  const std::string* file = nullptr;  // it lasts as long as the process; null if it is not known
  int line = 0;

  std::string text() const { return file ? *file + ":" + std::to_string(line) : ""; }
};

// What a rank asks for. The memory it points to must stay valid until the operation is done.
struct Request {
  Kind kind = Kind::Barrier;
  std::string name;  // empty: matched with the other ranks' unnamed requests, in order
  uint32_t set = 0;  // the process set; 0 is the whole job

  // A group is agreed on as one. It has a kind and a name, and its members have the rest.
  bool is_group = false;
  std::vector<Request> members;

  // Only compared and shown: the core sees segments.
  std::string type_name;
  std::vector<int64_t> shape;

  // Elements of `type` for a reduction, otherwise bytes. A broadcast is in place, on `out`.
  // A reduce-scatter has a segment for each rank of the set.
  std::vector<Segment> segments;
  std::optional<GpuPlace> gpu;  // unless they are in host memory

  DType type = DType::UInt8;
  ReduceOp op = ReduceOp::Sum;
  bool average = false;
  Adasum adasum = Adasum::No;  // on host memory only
  double prescale = 1;
  double postscale = 1;
  Compress compress = Compress::Nowhere;
  DType compressed_type = DType::Float16;
  double compression_scale = 1;
  int block_bits = 0;  // unless 0, a BlockFormat in place of those two
  bool check_finite = false;
  bool is_native = false;  // see Reduction

  // What tuning has chosen.
  int lanes = kAllLanes;          // it takes its turn among the first so many
  bool has_short_pieces = false;  // between hosts, on their lanes

  // Gradients are not fused further, and may be withdrawn.
  bool is_gradient = false;

  // The engine sets these on a GPU: what was launched in program order before this request, and of
  // a second attempt, the pieces that have overflowed.
  ProgramOrder follows;
  std::vector<size_t> resends;

  int root = 0;  // as a rank of the job

  // The first dimension of an alltoall, or of a ragged allgather, may differ among ranks. The
  // output is allocated, on any thread, when it is known how many rows each rank sends to this one.
  bool ragged = true;
  size_t row_bytes = 0;
  std::vector<uint64_t> splits;  // an alltoall's rows for each rank
  std::function<std::byte*(const std::vector<uint64_t>& rows)> allocate;
  bool has_output =
      false;  // not ragged, and `allocate` only returns memory that the caller brought
  bool skips_joined = false;  // a ragged allgather to which a rank that has joined gives no rows

  // A join with none is a farewell: the rank only keeps the job alive for the others' process sets,
  // and the job fails if one of them needs it.
  FillerSource fillers;
  uint32_t closes_set = 0;  // a barrier after which this process set takes no more
  bool releases_its_set() const { return set != 0 && closes_set == set; }

  // Why this rank cannot take part. The other ranks then get an error instead of waiting for it.
  std::string refusal;

  // Only shown.
  CallSite site;
  bool is_vote = false;
  std::vector<std::string> parameters;  // of a bucket, if there is a timeline
  // Called once it has finished, on any thread and perhaps under the engine's lock.
  void (*on_end)() = nullptr;

  bool sizes_output_late() const { return kind == Kind::Allgather || kind == Kind::Alltoall; }
};

// Of the request or its members: each GPU once, with all of its streams.
std::vector<GpuPlace> places_of(const Request& request);

// Of this rank's input, as the program has it.
size_t bytes_of(const Request& request);
// "vote", "gradients" or "collective"
const char* role_of(const Request& request);

// A hash of all that must be equal on all ranks, apart from the name.
uint64_t signature_of(const Request& request);

// What ranks compare of a request, in words.
struct Description {
  enum Field { kRefusal, kOperation, kType, kShape, kPlace, kRoot, kScale, kWire, kFieldCount };
  std::array<std::string, kFieldCount> fields;

  explicit Description(const Request& request);
  Description() = default;

  // "allreduce (Sum) of float32 [3, 4]"
  std::string text() const;
};

// What tells requests apart when their descriptions do not: "; a gradient; lanes: 2"
std::string fine_print(const Request& request);

// "allreduce"
std::string name_of(Kind kind);
// "[3, 4]", or "[*, 4]"
std::string shape_text(const std::vector<int64_t>& shape, bool first_is_free = false);

}  // namespace perseus
