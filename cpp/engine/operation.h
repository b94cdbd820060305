#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agreement/ticket.h"
#include "collectives/lane.h"
#include "gpu/place.h"
#include "support/bell.h"

namespace perseus {

// What a rank asks for. The memory it points to must stay valid until the operation is done.
struct Request {
  Kind kind = Kind::Barrier;
  std::string name;  // empty: matched with the other ranks' unnamed requests, in order

  // Only compared and shown: the core sees segments.
  std::string type_name;
  std::vector<int64_t> shape;

  // Elements of `type` for an allreduce, otherwise bytes. A broadcast is in place, on `out`.
  std::vector<Segment> segments;
  std::optional<GpuPlace> gpu;  // unless they are in host memory

  DType type = DType::UInt8;
  ReduceOp op = ReduceOp::Sum;
  bool average = false;
  double prescale = 1;
  double postscale = 1;
  Compress compress = Compress::Nowhere;
  double compression_scale = 1;
  bool check_finite = false;

  // Gradients are not fused further, and are withdrawn if a backward pass stops waiting for them.
  bool is_gradient = false;

  int root = 0;

  // An allgather's first dimension may differ among ranks if it is ragged. Its output is allocated,
  // on any thread, when every rank's number of rows is known.
  bool ragged = true;
  size_t row_bytes = 0;
  std::function<std::byte*(const std::vector<uint64_t>& rows)> allocate;

  // Why this rank cannot take part. The other ranks then get an error instead of waiting for it.
  std::string refusal;
};

// What ranks compare of a request, in words.
struct Description {
  enum Field { kRefusal, kOperation, kType, kShape, kPlace, kRoot, kScale, kWire, kFieldCount };
  std::array<std::string, kFieldCount> fields;

  explicit Description(const Request& request);
  Description() = default;

  // "allreduce (Sum) of float32 [3, 4]"
  std::string text() const;
};

class Operation {
 public:
  enum class State { Pending, Done, Withdrawn, Failed };

  Operation(Request given, uint64_t index);
  // Answers another rank's ticket, which this rank has no request for.
  Operation(Request given, uint64_t index, const Ticket& answer)
      : request(std::move(given)), unnamed_index(index), ticket(answer), has_no_caller(true) {}

  // "'loss'" or "unnamed operation 7"
  std::string label() const;

  State state() const { return state_.load(); }
  bool is_finished() const { return state() != State::Pending; }
  void finish(State state) { state_.store(state); }
  void fail(std::exception_ptr error);
  void throw_if_failed() const;

  Request request;
  const uint64_t unnamed_index;  // counted from 1; 0 if the request has a name
  Ticket ticket;
  const bool has_no_caller;  // a refusal or an answer: nobody waits for it

  // Where the caller's streams were when it asked.
  std::vector<Mark> ready;

  // The engine's, changed under its lock.
  std::atomic<bool> is_attended{false};  // submitted by a caller who is about to wait
  std::shared_ptr<Operation> successor;  // has the same key, and is posted once this is decided

 private:
  std::atomic<State> state_{State::Pending};
  std::exception_ptr error_;
};

using OperationPtr = std::shared_ptr<Operation>;
using Operations = std::vector<OperationPtr>;

}  // namespace perseus
