#include "engine/operation.h"

#include <set>

#include "support/hash.h"

namespace perseus {
namespace {

enum Seed : uint64_t { kNamedKey = 1, kUnnamedKey };

// As in Horovod, operations of different kinds may use one name at the same time.
uint64_t key_of(const Request& request, uint64_t unnamed_index) {
  if (request.kind == Kind::Join) return Ticket::kJoin;
  Hash hash = request.name.empty() ? Hash(kUnnamedKey).add(unnamed_index)
                                   : Hash(kNamedKey).add(request.name).add(request.kind);
  return std::max<uint64_t>(hash.add(request.set).value(), Ticket::kEventCount);
}

}  // namespace

// The signature covers the name too, so that a collision of keys is an error, not a wrong result.
Operation::Operation(Request given, uint64_t index)
    : request(std::move(given)),
      unnamed_index(index),
      ticket{key_of(request, index),
             Hash(signature_of(request)).add(request.name).add(index).value(),
             request.refusal.empty() ? 0 : uint32_t{Ticket::kMismatch}} {}

std::string Operation::label_of(Kind kind, const std::string& name, uint64_t unnamed_index) {
  if (kind == Kind::Join) return "join()";
  if (!name.empty()) return "'" + name + "'";
  return "unnamed operation " + std::to_string(unnamed_index);
}

Meter::Wait::Subject Operation::subject() const {
  const std::string kind = request.kind == Kind::Join ? "" : " (" + name_of(request.kind) + ")";
  return {label() + kind, request.site.text()};
}

void Operation::finish(State state) { state == State::Done ? note_part_finished() : settle(state); }

void Operation::fail(std::exception_ptr error) {
  if (is_finished()) return;
  error_ = std::move(error);
  note_part_finished();
}

void Operation::throw_if_failed() const {
  if (state() == State::Failed) std::rethrow_exception(error_);
}

// A group that has a failed member has to finish, since only then does it raise.
bool Operation::has_reached(Stage stage) const {
  if (is_finished() || stage == Stage::Finished) return is_finished();
  if (members_.empty()) return stage_ >= stage;
  return std::all_of(members_.begin(), members_.end(), [&](const OperationPtr& member) {
    return member->state() != State::Failed && member->has_reached(stage);
  });
}

void Operation::note_launched(const std::vector<Mark>& ends, bool is_final) {
  stage_ = is_final ? Stage::Queued : Stage::Launched;
  ends_ = ends;
}

std::vector<Mark> Operation::ends() const {
  std::set<Mark> all(ends_.begin(), ends_.end());
  for (const OperationPtr& member : members_)
    all.insert(member->ends_.begin(), member->ends_.end());
  return {all.begin(), all.end()};
}

void Operation::note_part_finished() {
  if (--unfinished_parts_ == 0 && !is_finished()) settle(error_ ? State::Failed : State::Done);
}

void Operation::settle(State state) {
  ends_.clear();
  members_.clear();
  state_.store(state);
  if (request.on_end) request.on_end();
  const OperationPtr whole = std::move(whole_);
  if (!whole) return;
  if (whole->request.is_group && !whole->error_) whole->error_ = error_;
  whole->note_part_finished();
}

void Operation::add_part(const OperationPtr& whole, Operation& part) {
  ++whole->unfinished_parts_;
  part.whole_ = whole;
}

Operations Operation::split(const OperationPtr& group) {
  Operations parts;
  for (Request& member : group->request.members) {
    member.name = group->request.name;
    member.set = group->request.set;
    const Ticket ticket{Hash(group->ticket.key).add(parts.size()).value(), 0, 0};
    parts.push_back(std::make_shared<Operation>(std::move(member), group->unnamed_index, ticket));
    if (parts.back()->request.gpu) parts.back()->ready = group->ready;
    add_part(group, *parts.back());
  }
  group->ready.clear();
  group->members_ = parts;
  group->finish(State::Done);
  return parts;
}

}  // namespace perseus
