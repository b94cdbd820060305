#include "engine/stall_detector.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "engine/filling_in.h"
#include "engine/mismatch.h"
#include "support/log.h"

namespace perseus {
namespace {

// How often ranks that are stuck compare notes again.
constexpr Duration kStuckInterval = std::chrono::milliseconds(500);
// The ranks outside a process set may never be blocked, so one that waits inside calls for
// snapshots: after this long, and then whenever the wait has doubled.
constexpr Duration kBlockedInSetAfter = std::chrono::milliseconds(50);
// Snapshots hold all ranks up for a round trip, which a host that works by itself is to be spared.
constexpr Duration kBlockedInHostAfter = std::chrono::seconds(1);
constexpr int kSnapshotsInTimeout = 8;
constexpr double kSecondsBeforeStallReport = 3;
constexpr size_t kMostFramesShown = 20;

bool is_worth_a_report(const Verdict& verdict) {
  return !verdict.report.empty() && verdict.seconds_stuck >= kSecondsBeforeStallReport;
}

std::string in_words(const std::vector<Stack>& stacks) {
  std::string text;
  for (const auto& [frames, is_main, made_last_call] : stacks) {
    if (!is_main && !made_last_call) continue;
    text += text.empty() ? "" : "\n    and ";
    text += is_main ? "the main thread" : "the thread of its last collective";
    const size_t skipped = frames.size() - std::min(frames.size(), kMostFramesShown);
    if (skipped > 0) text += "\n      ...";
    for (size_t i = skipped; i < frames.size(); ++i) text += "\n      " + frames[i];
  }
  return text;
}

}  // namespace

StallDetector::StallDetector(const Topology& topology, const Options& options, std::mutex& mutex,
                             Health& health, ProcessSets& sets, Negotiator& negotiator,
                             JoinState& join, const Ending& ending)
    : topology_(topology),
      options_(options),
      mutex_(mutex),
      health_(health),
      sets_(sets),
      negotiator_(negotiator),
      join_(join),
      ending_(ending) {}

// On a busy machine all ranks may say that they are blocked while a decision is on its way. That
// word is out of date when the decision arrives, and ranks that are still blocked repeat it.
bool StallDetector::note_batch(const std::vector<Ticket>& batch) {
  // Other hosts do not see such a batch, and the count must be the same on all.
  if (topology_.host_count() > 1 && batch.front().is_for_one_host()) return false;
  ++batches_read_;
  last_batch_at_ = Clock::now();
  stuck_ = false;
  for (const Ticket& decision : batch) {
    if (decision.key == Ticket::kJoin) return true;
    if (decision.key != Ticket::kStall) continue;
    const bool is_call = decision.flags & Ticket::kImmediate;
    if (is_call || (batch.size() == 1 && decision.signature == batches_read_)) return true;
  }
  return false;
}

StallDetector::Wait StallDetector::begin_wait(const Operation& operation,
                                              const WaitOptions& options) {
  return waiters_.insert(waiters_.end(), {&operation, &options});
}

bool StallDetector::note_waiting(Waiter& waiter, Clock::time_point now) {
  const Duration waited = waiter.waited.read(now);
  const Duration quiet = std::min(waited, now - last_batch_at_);
  if (waited >= kBlockedAfter && waiter.operation->is_undecided)
    note_blocked(waiter, waited, quiet);
  return quiet >= kBlockedAfter;
}

// When all ranks have said this after the same batch, the tally decides on a stall.
void StallDetector::note_blocked(Waiter& waiter, Duration waited, Duration quiet) {
  const Duration limit = std::min(options_.stall_limit, waiter.options->limit);
  const Duration longest = std::min(limit, options_.stall_warning);
  const Duration interval =
      std::clamp<Duration>(waiter.last_snapshot, kBlockedInSetAfter,
                           std::max(kBlockedInSetAfter, options_.timeout / kSnapshotsInTimeout));
  if (waited - waiter.last_complaint >= longest ||
      (waited >= limit && waiter.last_complaint < limit)) {
    waiter.last_complaint = waited;
    call_for_snapshots();
  } else if (waiter.options->is_passive) {
    return;
  } else if (join_.has_any_joined() && !join_.has_joined() &&
             !std::exchange(waiter.has_asked_the_joined, true)) {
    call_for_snapshots();  // for a process set, they answer only what is waited for
  } else if (topology_.host_count() > 1 && waiter.operation->ticket.is_for_one_host() &&
             waited < kBlockedInHostAfter) {
    return;
  } else if (stuck_ && waiter.options->give_way > 0 && !waiter.is_in_snapshot) {
    call_for_snapshots();  // here is a way out that the last verdict did not know of
  } else if (const bool may_be_stuck_still = std::exchange(has_given_way_, false);
             waiter.operation->request.set != 0 &&
             (may_be_stuck_still || waited >= waiter.last_snapshot + interval)) {
    waiter.last_snapshot = waited;
    call_for_snapshots();
  } else if (quiet >= kBlockedAfter && blocked_at_ != batches_read_ + 1 &&
             !(stuck_ && quiet < kStuckInterval)) {
    blocked_at_ = batches_read_ + 1;
    negotiator_.post({Ticket::kStall, blocked_at_, Ticket::kSupersedes});
  }
}

// What is submitted before the next snapshot is in it, so one call at a time is enough.
void StallDetector::call_for_snapshots() {
  if (std::exchange(has_called_for_snapshots_, true)) return;
  negotiator_.post({Ticket::kStall, 0, Ticket::kImmediate});
}

Snapshot StallDetector::take_snapshot() {
  Snapshot snapshot{join_.has_joined()};
  snapshot.history = history_.text();
  snapshot.has_said_farewell = join_.has_joined() && !join_.own()->request.fillers;
  snapshot.would_report_stall = options_.reports_stalls && !stall_reported_;
  snapshot.would_report_delay = options_.reports_stalls && Clock::now() >= next_delay_report_;
  snapshot.sets = sets_.open_ids();
  for (Waiter& waiter : waiters_) waiter.is_in_snapshot = false;
  std::set<uint32_t> listed{0};
  for (const auto& [key, operation] : negotiator_.undecided()) {
    const Request& request = operation->request;
    snapshot.pending.push_back(
        {key, operation->ticket.signature, request.set, operation->unnamed_index, request.name,
         operation->label(), Description(request).text(), request.site.text(),
         join_.has_any_joined() ? outline_of(request) : "", request.is_gradient,
         operation->is_answer, operation->is_withdrawing, negotiator_.has_successor(key)});
    if (listed.insert(request.set).second) {
      const ProcessSet& set = sets_.at(request.set);
      snapshot.rosters.push_back({set.id, set.topology.job_ranks(), set.whole});
    }
    if (request.releases_its_set()) snapshot.released.push_back(request.set);
    Snapshot::Entry& entry = snapshot.pending.back();
    for (Waiter& waiter : waiters_) {
      // A wait for a successor is first of all one for this operation.
      if (waiter.operation->ticket.key != key || !waiter.operation->is_undecided) continue;
      const Duration waited = waiter.last_snapshot = waiter.waited.read();
      entry.is_overdue |= waited >= waiter.options->limit;
      if (waiter.options->is_passive || waiter.has_ended) continue;
      waiter.is_in_snapshot = true;
      entry.give_way = std::max(entry.give_way, waiter.options->give_way);
      if (!std::exchange(entry.is_awaited, true)) snapshot.seconds_waited = to_seconds(waited);
    }
  }
  return snapshot;
}

// Were the log read between a snapshot and its verdict, that could answer a key which has been
// decided meanwhile, and so end the next operation of that name.
Task StallDetector::swap_snapshots() {
  negotiator_.hold_log();
  has_called_for_snapshots_ = false;
  const auto swap = [this, join = join_.own(), own = take_snapshot().serialize()](Lane& lane,
                                                                                  const auto&) {
    std::vector<Snapshot> all;
    for (const auto& bytes : lane.gather(own)) all.push_back(Snapshot::parse(bytes));
    Verdict verdict = judge(all, topology_, options_.timeout);
    const Reports reports = reports_for(verdict, all[0]);
    if (reports.any() && !verdict.late.empty()) {
      const bool is_late = verdict.late.count(topology_.rank()) > 0;
      const auto stacks = lane.gather(is_late ? in_words(options_.stacks()) : "");
      verdict.details += titled("Where the ranks are that have not come, innermost call last",
                                tabulate_by_rank(topology_, stacks));
    }
    const Operations answers = make_answers(verdict, join.get());
    std::lock_guard lock(mutex_);
    negotiator_.release_log();
    if (!ending_.closed()) carry_out(verdict, reports, answers);
    return std::exception_ptr();
  };
  if (!join_.has_joined()) return {{}, swap};
  ++sets_.at(0).running;
  return {{join_.keep_open()}, swap};
}

// The same on all ranks.
StallDetector::Reports StallDetector::reports_for(const Verdict& verdict,
                                                  const Snapshot& of_first) const {
  return {
      of_first.would_report_stall && is_worth_a_report(verdict),
      of_first.would_report_delay && verdict.seconds_delayed >= to_seconds(options_.stall_warning),
      verdict.fatal || verdict.gives_up ||
          verdict.seconds_delayed >= to_seconds(options_.stall_limit)};
}

// With no lock held.
Operations StallDetector::make_answers(const Verdict& verdict, const Operation* join) const {
  Operations answers;
  for (const auto& [entry, flags, refusal] : verdict.answers) {
    Request request;
    request.name = entry.name;
    request.set = entry.set;
    request.refusal = refusal;
    const Ticket ticket{entry.key, flags ? 0 : entry.signature, flags};
    answers.push_back(std::make_shared<Operation>(std::move(request), entry.unnamed_index, ticket));
    if (!flags) join_.fill_in(*answers.back(), entry.outline, *join);
  }
  return answers;
}

void StallDetector::carry_out(const Verdict& verdict, Reports reports, const Operations& answers) {
  if (std::optional<Failure> cause = verdict.fatal) {
    cause->text += verdict.details;
    return health_.fail(std::move(*cause));
  }
  stuck_ = verdict.is_stuck;
  give_way(verdict);
  complain(verdict, reports);
  attach_report(verdict);
  post_answers(answers);
  if (join_.have_all_joined() && !verdict.prolongs_join) join_.end();
}

void StallDetector::post_answers(const Operations& answers) {
  std::vector<Ticket> tickets;
  for (const OperationPtr& answer : answers) {
    ProcessSet* const set = sets_.find_open(answer->request.set);
    if (!set) continue;
    // The answer takes the place of this rank's own unnamed operation of that number.
    set->unnamed_count = std::max(set->unnamed_count, answer->unnamed_index);
    if (!negotiator_.enter_answer(answer)) continue;
    tickets.push_back(answer->ticket = set->addressed(answer->ticket));
    if (answer->request.refusal.empty()) Operation::add_part(join_.own(), *answer);
  }
  negotiator_.post(tickets.data(), tickets.size());
}

void StallDetector::give_way(const Verdict& verdict) {
  for (Waiter& waiter : waiters_) {
    if (waiter.is_in_snapshot && waiter.options->give_way == verdict.give_way &&
        verdict.sets_giving_way.count(waiter.operation->request.set)) {
      waiter.has_ended = has_given_way_ = true;
    }
  }
}

// The error repeats the report, since a log may be off or out of sight.
void StallDetector::attach_report(const Verdict& verdict) {
  if (!verdict.gives_up) return;
  const auto report = std::make_shared<const std::string>(verdict.details);
  for (const Answer& answer : verdict.answers) {
    const auto own = negotiator_.undecided().find(answer.entry.key);
    if (own != negotiator_.undecided().end()) own->second->stall_report = report;
  }
}

void StallDetector::complain(const Verdict& verdict, Reports reports) {
  if (verdict.seconds_delayed >= to_seconds(options_.stall_limit)) {
    Failure cause = verdict.delay;
    cause.text += " (HOROVOD_STALL_SHUTDOWN_TIME_SECONDS)" + verdict.details;
    return health_.fail(std::move(cause));
  }
  if (topology_.rank() != 0) return;
  stall_reported_ = is_worth_a_report(verdict);
  if (reports.stall) {
    std::ostringstream text;
    text << "ranks are waiting for different operations. This becomes an error after "
         << to_seconds(options_.timeout) << " s (GLOO_TIMEOUT_SECONDS).";
    log_warning(text.str() + verdict.report + verdict.details);
  }
  if (reports.delay) {
    next_delay_report_ = Clock::now() + options_.stall_warning / 2;
    log_warning(verdict.delay.text + verdict.details);
  }
}

}  // namespace perseus
