#include "engine/negotiator.h"

#include <algorithm>

namespace perseus {

void Negotiator::post(const Ticket* tickets, size_t count, bool cut) {
  try {
    board_.post(tickets, count, cut);
  } catch (const std::exception& error) {
    health_.fail_here(error);
  }
}

void Negotiator::require_room() const {
  if (undecided_.size() + successors_.size() < kMostPending) return;
  throw std::invalid_argument("more than " + std::to_string(kMostPending) +
                              " operations are waiting for the other ranks");
}

bool Negotiator::enter(const OperationPtr& operation) {
  operation->is_undecided = true;
  if (undecided_.try_emplace(operation->ticket.key, operation).second) return true;
  successors_.emplace(operation->ticket.key, operation);
  return false;
}

bool Negotiator::enter_answer(const OperationPtr& answer) {
  return undecided_.try_emplace(answer->ticket.key, answer).second;
}

bool Negotiator::withdraw(const OperationPtr& operation) {
  if (!operation->is_undecided || std::exchange(operation->is_withdrawing, true)) return false;
  const auto [first, last] = successors_.equal_range(operation->ticket.key);
  const auto own = std::find_if(first, last, [&](const auto& s) { return s.second == operation; });
  if (own == last) return true;
  successors_.erase(own);
  operation->is_undecided = false;
  operation->finish(Operation::State::Withdrawn);
  board_.seat().callers.ring();
  return false;
}

OperationPtr Negotiator::take_decided(uint64_t key) {
  const auto entry = undecided_.find(key);
  if (entry == undecided_.end()) {
    throw std::runtime_error("an operation was agreed on that was never posted");
  }
  OperationPtr operation = std::move(entry->second);
  operation->is_undecided = false;
  const auto next = successors_.lower_bound(key);
  if (next != successors_.end() && next->first == key) {
    entry->second = std::move(successors_.extract(next).mapped());
    post(entry->second->ticket);
  } else {
    undecided_.erase(entry);
  }
  return operation;
}

void Negotiator::fail(const std::exception_ptr& error, std::optional<uint32_t> set) {
  const auto fail_in = [&](auto& operations) {
    for (auto entry = operations.begin(); entry != operations.end();) {
      Operation& operation = *entry->second;
      if (set && operation.request.set != *set) {
        ++entry;
        continue;
      }
      operation.is_undecided = false;
      operation.fail(error);
      entry = operations.erase(entry);
    }
  };
  fail_in(undecided_);
  fail_in(successors_);
}

}  // namespace perseus
