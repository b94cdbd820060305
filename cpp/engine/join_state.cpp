#include "engine/join_state.h"

#include "engine/filling_in.h"

namespace perseus {

Ticket JoinState::ticket() const {
  if (negotiator_.is_undecided(Ticket::kJoin)) {
    throw std::invalid_argument("this rank is in join() already");
  }
  return {Ticket::kJoin, static_cast<uint64_t>(topology_.rank()), Ticket::kImmediate};
}

void JoinState::note_joined(int rank) {
  ++joined_count_;
  last_to_join_ = rank;
  has_joined_ |= rank == topology_.rank();
}

OperationPtr JoinState::own() const {
  return has_joined_ ? negotiator_.undecided().at(Ticket::kJoin) : nullptr;
}

OperationPtr JoinState::keep_open() const {
  Request request;
  request.kind = Kind::Join;
  const auto part = std::make_shared<Operation>(std::move(request), 0);
  Operation::add_part(own(), *part);
  return part;
}

void JoinState::fill_in(Operation& answer, const std::string& outline,
                        const Operation& join) const {
  perseus::fill_in(answer, outline, join.request.fillers);
  answer.ready = mark_(places_of(answer.request));
}

void JoinState::end() {
  joined_count_ = 0;
  has_joined_ = false;
  const OperationPtr join = negotiator_.take_decided(Ticket::kJoin);
  join->last_to_join = last_to_join_;
  join->finish(Operation::State::Done);
}

}  // namespace perseus
