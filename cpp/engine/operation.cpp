#include "engine/operation.h"

#include <sstream>

#include "support/hash.h"

namespace perseus {
namespace {

enum Seed : uint64_t { kNamedKey = 1, kUnnamedKey, kSignature };

// As in Horovod, operations of different kinds may use one name at the same time.
uint64_t key_of(const Request& request, uint64_t unnamed_index) {
  const uint64_t hash = request.name.empty()
                            ? Hash(kUnnamedKey).add(unnamed_index).value()
                            : Hash(kNamedKey).add(request.name).add(request.kind).value();
  return std::max<uint64_t>(hash, Ticket::kEventCount);
}

bool first_dimension_is_free(const Request& request) {
  return request.kind == Kind::Allgather && request.ragged;
}

// It covers the name too, so that a collision of keys is an error and never a wrong result.
uint64_t signature_of(const Request& r, uint64_t unnamed_index) {
  Hash hash(kSignature);
  hash.add(r.name).add(unnamed_index).add(r.kind).add(r.type_name).add(r.type).add(r.op);
  hash.add(r.average).add(r.prescale).add(r.postscale).add(r.compress).add(r.compression_scale);
  hash.add(r.root).add(r.ragged).add(r.row_bytes).add(r.is_gradient).add(r.check_finite);
  hash.add(r.gpu.has_value()).add(r.shape.size());
  for (size_t i = first_dimension_is_free(r); i < r.shape.size(); ++i) hash.add(r.shape[i]);
  if (r.kind != Kind::Allgather) {
    for (const Segment& segment : r.segments) hash.add(segment.count);
  }
  return hash.value();
}

std::string operation_in_words(const Request& request) {
  constexpr const char* kOps[] = {"Sum", "Min", "Max", "Product"};
  switch (request.kind) {
    case Kind::Allreduce:
      return std::string("allreduce (") +
             (request.average ? "Average" : kOps[static_cast<int>(request.op)]) + ")";
    case Kind::Allgather:
      return request.ragged ? "allgather" : "allgather (stacked)";
    case Kind::Broadcast:
      return "broadcast";
    default:
      return "barrier";
  }
}

std::string shape_in_words(const Request& request) {
  std::string text = "[";
  for (size_t i = 0; i < request.shape.size(); ++i) {
    if (i > 0) text += ", ";
    text += i == 0 && first_dimension_is_free(request) ? "*" : std::to_string(request.shape[i]);
  }
  return text + "]";
}

std::string number(double value) {
  std::ostringstream text;
  text.precision(17);
  text << value;
  return text.str();
}

}  // namespace

Description::Description(const Request& r) {
  fields[kRefusal] = r.refusal;
  if (!r.refusal.empty()) return;
  fields[kOperation] = operation_in_words(r);
  if (r.kind == Kind::Barrier) return;
  fields[kType] = "of " + r.type_name;
  fields[kShape] = shape_in_words(r);
  if (r.gpu) fields[kPlace] = "on a GPU";
  if (r.kind == Kind::Broadcast) fields[kRoot] = "from root " + std::to_string(r.root);
  if (r.prescale != 1 || r.postscale != 1) {
    fields[kScale] =
        "with prescale " + number(r.prescale) + " and postscale " + number(r.postscale);
  }
  constexpr const char* kWires[] = {"", "compressed between hosts", "compressed",
                                    "compressed outside shared memory"};
  fields[kWire] = kWires[static_cast<int>(r.compress)];
}

std::string Description::text() const {
  std::string text;
  for (const std::string& field : fields) {
    if (!field.empty()) text += (text.empty() ? "" : " ") + field;
  }
  return text;
}

Operation::Operation(Request given, uint64_t index)
    : request(std::move(given)),
      unnamed_index(index),
      ticket{key_of(request, unnamed_index), signature_of(request, unnamed_index),
             request.refusal.empty() ? 0 : uint64_t{Ticket::kMismatch}},
      has_no_caller(!request.refusal.empty()) {}

std::string Operation::label() const {
  if (!request.name.empty()) return "'" + request.name + "'";
  return "unnamed operation " + std::to_string(unnamed_index);
}

void Operation::fail(std::exception_ptr error) {
  error_ = std::move(error);
  finish(State::Failed);
}

void Operation::throw_if_failed() const {
  if (state() == State::Failed) std::rethrow_exception(error_);
}

}  // namespace perseus
