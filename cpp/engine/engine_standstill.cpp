#include <algorithm>
#include <cstdio>
#include <set>

#include "engine/engine.h"
#include "engine/filling_in.h"

namespace perseus {
namespace {

constexpr double kSecondsBeforeStallReport = 3;

}  // namespace

// The ranks that lack the operation post a ticket in its place, and the tally then decides as ever.
// An unnamed one would make them skip the numbers before it.
void Engine::withdraw(const OperationPtr& operation) {
  if (!operation->request.is_gradient || operation->unnamed_index > 0) {
    throw std::invalid_argument(operation->label() +
                                " cannot be withdrawn: only a gradient with a name can");
  }
  Lock lock(mutex_);
  if (!operation->is_undecided || std::exchange(operation->is_withdrawing, true)) return;
  const auto [first, last] = successors_.equal_range(operation->ticket.key);
  const auto own = std::find_if(first, last, [&](const auto& s) { return s.second == operation; });
  if (own == last) return call_for_snapshots();
  successors_.erase(own);
  operation->is_undecided = false;
  operation->finish(Operation::State::Withdrawn);
  board_.seat().callers.ring();
}

// What is submitted before the next snapshot is in it, so one call at a time is enough.
void Engine::call_for_snapshots() {
  if (std::exchange(has_called_for_snapshots_, true)) return;
  const Ticket call{Ticket::kStandstill, 0, Ticket::kImmediate};
  post(&call, 1);
}

// On a busy machine all ranks may say that they are blocked while a decision is on its way. That
// word is out of date when the decision arrives, and ranks that are still blocked repeat it.
bool Engine::needs_snapshots(const Ticket& decision, size_t batch_size) const {
  if (decision.key != Ticket::kStandstill) return decision.key == Ticket::kJoin;
  const bool is_call = decision.flags & Ticket::kImmediate;
  return is_call || (batch_size == 1 && decision.signature == batches_read_);
}

Snapshot Engine::take_snapshot() {
  Snapshot snapshot{has_joined_};
  snapshot.history = history_.text();
  snapshot.has_said_farewell = has_joined_ && !undecided_.at(Ticket::kJoin)->request.fillers;
  for (const auto& [id, set] : sets_) {
    if (!set->is_leaving) snapshot.sets.push_back(id);
  }
  for (Waiter& waiter : waiters_) waiter.is_in_snapshot = false;
  std::set<uint32_t> listed{0};
  for (const auto& [key, operation] : undecided_) {
    const Request& request = operation->request;
    snapshot.pending.push_back(
        {key, operation->ticket.signature, request.set, operation->unnamed_index, request.name,
         operation->label(), Description(request).text(),
         joined_count_ > 0 ? outline_of(request) : "", request.is_gradient, operation->is_answer,
         operation->is_withdrawing, successors_.find(key) != successors_.end()});
    if (listed.insert(request.set).second) {
      snapshot.rosters.push_back({request.set, sets_.at(request.set)->topology.job_ranks()});
    }
    Snapshot::Entry& entry = snapshot.pending.back();
    for (Waiter& waiter : waiters_) {
      // A wait for a successor is first of all one for this operation.
      if (waiter.operation->ticket.key != key || !waiter.operation->is_undecided) continue;
      const Duration waited = waiter.last_snapshot = Clock::now() - waiter.since;
      entry.is_overdue |= waited >= waiter.options->limit;
      if (waiter.options->is_passive || waiter.has_ended) continue;
      waiter.is_in_snapshot = true;
      entry.give_way = std::max(entry.give_way, waiter.options->give_way);
      if (!std::exchange(entry.is_awaited, true)) snapshot.seconds_waited = to_seconds(waited);
    }
  }
  return snapshot;
}

void Engine::schedule_standstill() {
  awaits_verdict_ = true;
  has_called_for_snapshots_ = false;
  const bool all_have_joined = joined_count_ == topology_.size();
  const OperationPtr join = has_joined_ ? undecided_.at(Ticket::kJoin) : nullptr;
  const auto swap = [this, join, all_have_joined, own = take_snapshot().serialize()](Lane& lane,
                                                                                     const auto&) {
    std::vector<Snapshot> all;
    for (const auto& bytes : lane.gather(own)) all.push_back(Snapshot::parse(bytes));
    const Verdict verdict = judge(all, topology_, options_.timeout);
    const Operations answers = make_answers(verdict, join.get());
    Lock lock(mutex_);
    awaits_verdict_ = false;
    if (closed_) return std::exception_ptr();
    if (!verdict.fatal.empty()) {
      health_.fail(verdict.fatal);
      control_->wake();
      return std::exception_ptr();
    }
    stuck_ = verdict.is_stuck;
    give_way(verdict);
    complain(verdict);
    attach_report(verdict);
    post_answers(answers, join);
    if (all_have_joined && !verdict.prolongs_join) end_join(*join);
    return std::exception_ptr();
  };
  tasks_.push({join ? Operations{keep_open(join)} : Operations{}, swap});
}

// With no lock held, as memory to fill in with comes from the caller's world.
Operations Engine::make_answers(const Verdict& verdict, const Operation* join) {
  Operations answers;
  for (const auto& [entry, flags, refusal] : verdict.answers) {
    Request request;
    request.name = entry.name;
    request.set = entry.set;
    request.refusal = refusal;
    const Ticket ticket{entry.key, flags ? 0 : entry.signature, flags};
    answers.push_back(std::make_shared<Operation>(std::move(request), entry.unnamed_index, ticket));
    if (flags) continue;
    fill_in(*answers.back(), entry.outline, join->request.fillers);
    answers.back()->ready = mark(places_of(answers.back()->request));
  }
  return answers;
}

void Engine::post_answers(const Operations& answers, const OperationPtr& join) {
  std::vector<Ticket> tickets;
  for (const OperationPtr& answer : answers) {
    const auto found = sets_.find(answer->request.set);
    if (found == sets_.end() || found->second->is_leaving) continue;
    ProcessSet& set = *found->second;
    // The answer takes the place of this rank's own unnamed operation of that number.
    set.unnamed_count = std::max(set.unnamed_count, answer->unnamed_index);
    if (!undecided_.try_emplace(answer->ticket.key, answer).second) continue;
    tickets.push_back(answer->ticket = set.addressed(answer->ticket));
    if (answer->request.refusal.empty()) Operation::add_part(join, *answer);
  }
  post(tickets.data(), tickets.size());
}

void Engine::give_way(const Verdict& verdict) {
  for (Waiter& waiter : waiters_) {
    if (waiter.is_in_snapshot && waiter.options->give_way == verdict.give_way &&
        verdict.sets_giving_way.count(waiter.operation->request.set)) {
      waiter.has_ended = has_given_way_ = true;
    }
  }
}

// The error repeats the report, since a log may be off or out of sight.
void Engine::attach_report(const Verdict& verdict) {
  if (!verdict.gives_up) return;
  const auto report = std::make_shared<const std::string>(verdict.details);
  for (const Answer& answer : verdict.answers) {
    const auto own = undecided_.find(answer.entry.key);
    if (own != undecided_.end()) own->second->stall_report = report;
  }
}

void Engine::complain(const Verdict& verdict) {
  if (verdict.seconds_delayed >= to_seconds(options_.stall_limit)) {
    health_.fail(verdict.delay + " (HOROVOD_STALL_SHUTDOWN_TIME_SECONDS)");
    return control_->wake();
  }
  if (topology_.rank() != 0 || !options_.reports_stalls) return;
  const bool is_due = !verdict.report.empty() && verdict.seconds_stuck >= kSecondsBeforeStallReport;
  if (!std::exchange(stall_reported_, is_due) && is_due) {
    std::fprintf(stderr,
                 "perseus: ranks are waiting for different operations. This becomes an error "
                 "after %g s (GLOO_TIMEOUT_SECONDS).%s%s\n",
                 to_seconds(options_.timeout), verdict.report.c_str(), verdict.details.c_str());
  }
  if (verdict.seconds_delayed >= to_seconds(options_.stall_warning) &&
      Clock::now() >= next_delay_report_) {
    next_delay_report_ = Clock::now() + options_.stall_warning / 2;
    std::fprintf(stderr, "perseus: %s%s\n", verdict.delay.c_str(), verdict.details.c_str());
  }
}

}  // namespace perseus
