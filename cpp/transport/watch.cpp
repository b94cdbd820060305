#include "transport/watch.h"

#include <sstream>
#include <utility>

namespace perseus {

std::vector<Inquiry> Watch::note_started(int tag, const std::vector<Transfer>& transfers) {
  std::vector<Inquiry> questions;
  std::lock_guard lock(mutex_);
  for (const Transfer& each : transfers) {
    const uint64_t number = started_[{tag, each.peer, each.is_send}]++;
    questions.push_back({job_.rank(), each.peer, tag, each.is_send, Inquiry::kAsked, number});
  }
  return questions;
}

void Watch::ask(const Inquiry& question) {
  std::lock_guard lock(mutex_);
  outgoing_.push_back(question);
  control_.ring();
}

std::optional<bool> Watch::take_answer(const Inquiry& question) {
  std::lock_guard lock(mutex_);
  const auto entry = answers_.extract({question.tag, question.to});
  if (!entry) return {};
  const Inquiry& reply = entry.mapped();
  const bool fits = reply.asker_sends == question.asker_sends && reply.number == question.number;
  return fits ? std::optional(reply.answer == Inquiry::kYes) : std::nullopt;
}

void Watch::receive(Inquiry inquiry) {
  std::lock_guard lock(mutex_);
  if (inquiry.answer != Inquiry::kAsked) {
    answers_[{inquiry.tag, inquiry.from}] = inquiry;
    return;
  }
  const bool has_started =
      started_[{inquiry.tag, inquiry.from, !inquiry.asker_sends}] > inquiry.number;
  if (has_started && network_) network_->nudge();
  inquiry.answer = has_started ? Inquiry::kYes : Inquiry::kNo;
  std::swap(inquiry.from, inquiry.to);
  outgoing_.push_back(inquiry);
}

std::vector<Inquiry> Watch::take_outgoing() {
  std::lock_guard lock(mutex_);
  return std::exchange(outgoing_, {});
}

void Watch::fail_stuck(int peer, const std::string& trouble) {
  std::ostringstream why;
  why << "a transfer between them has made no progress for " << to_seconds(timeout_)
      << " s (GLOO_TIMEOUT_SECONDS)" << (trouble.empty() ? "" : "; ") << trouble;
  fail(Failure::kSilent, peer, why.str());
}

void Watch::fail_broken(int peer, const std::string& error) {
  health_.await_diagnosis();
  fail(Failure::kLost, peer, "their link broke: " + error);
}

void Watch::fail(Failure::Kind kind, int peer, const std::string& why) {
  health_.fail(
      Failure::of(kind, job_, peer, "is cut off from " + job_.who(job_.rank()) + ": " + why));
  throw JobError(health_.cause());
}

}  // namespace perseus
