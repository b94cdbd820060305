#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "engine/operation.h"
#include "negotiation/board.h"

namespace perseus {

// This rank's side of negotiation: the tickets that it posts, its operations that wait for a
// decision, and its reading of the log. Calls need the engine's lock.
class Negotiator {
 public:
  using ByKey = std::unordered_map<uint64_t, OperationPtr>;

  Negotiator(Board& board, Health& health) : board_(board), health_(health) {}

  // See Board::post(). An error fails the job, and is not thrown.
  void post(const Ticket* tickets, size_t count, bool cut = true);
  void post(const Ticket& ticket) { post(&ticket, 1); }

  // Throws std::invalid_argument if no further operation may wait.
  void require_room() const;
  // Returns whether the caller is to post the ticket. If the key is in use, the operation becomes
  // a successor, whose ticket is posted in its turn.
  bool enter(const OperationPtr& operation);
  // Takes no answer for a key that is in use, and then returns false.
  bool enter_answer(const OperationPtr& answer);
  // Ends a successor at once. Returns whether the other ranks have yet to be asked.
  bool withdraw(const OperationPtr& operation);

  // Those whose tickets have been posted.
  const ByKey& undecided() const { return undecided_; }
  bool is_undecided(uint64_t key) const { return undecided_.count(key) > 0; }
  bool has_successor(uint64_t key) const { return successors_.find(key) != successors_.end(); }

  OperationPtr take_decided(uint64_t key);
  // All that wait for a decision, or those of one process set.
  void fail(const std::exception_ptr& error, std::optional<uint32_t> set = std::nullopt);

  // No batch is read until each hold has been released.
  void hold_log() { ++holds_; }
  void release_log() { --holds_; }
  bool has_unread() const { return board_.has_unread(); }
  bool can_read(bool may_cut) const {
    return holds_ == 0 && (has_unread() || (may_cut && board_.can_cut()));
  }
  // Null if there is none. It is valid until the next call.
  const std::vector<Ticket>* read_batch() { return board_.read_batch(batch_) ? &batch_ : nullptr; }

 private:
  Board& board_;
  Health& health_;
  ByKey undecided_;
  // The tally takes one ticket a key from each rank, so later uses of a key wait here, in order.
  std::multimap<uint64_t, OperationPtr> successors_;
  std::vector<Ticket> batch_;
  int holds_ = 0;
};

}  // namespace perseus
