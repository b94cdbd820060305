#include "transport/exchanger.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "support/escape.h"
#include "support/meter.h"
#include "support/stopwatch.h"

namespace perseus {
namespace {

constexpr Duration kLongestBetweenQuestions = std::chrono::seconds(1);
constexpr int kFewestQuestions = 5;
// A short answer is often on its way already, and comes sooner than two threads would wake.
constexpr Duration kSpinOfCaller = std::chrono::microseconds(100);

}  // namespace

Exchanger::Exchanger(Network& network, int tag, size_t capacity, Watch& watch)
    : transport_(network.open(tag, capacity)),
      tag_(tag),
      buffer_(transport_->buffer()),
      capacity_(capacity),
      watch_(watch) {}

Exchanger::Exchange Exchanger::start(const std::vector<Transfer>& ranges) {
  transfers_.clear();
  for (const auto& [peer, is_send, offset, bytes] : ranges) {
    if (watch_.is_on_another_host(peer)) {
      (is_send ? meter().bytes_sent : meter().bytes_received) += bytes;
      if (is_send) traffic_.bytes_sent += bytes;
    }
    for (size_t at = 0; at < bytes; at += Transfer::kMostBytes) {
      transfers_.push_back(
          {peer, is_send, offset + at, std::min(Transfer::kMostBytes, bytes - at)});
    }
  }
  if (!transfers_.empty()) {
    transport_->start(transfers_);
    for (const Inquiry& each : watch_.note_started(tag_, transfers_)) unfinished_.push_back(each);
  }
  return done_ + unfinished_.size();
}

void Exchanger::finish(Exchange exchange) {
  const auto began = Clock::now();
  if (Escape::is_at_hand()) {
    while (done_ < exchange && Clock::now() < began + kSpinOfCaller) {
      if (!advance(exchange, Duration::zero())) std::this_thread::yield();
    }
  }
  while (done_ < exchange) {
    if (!advance(exchange)) sit_out(exchange);
  }
  traffic_.waited += Clock::now() - began;
}

// Returns whether a transfer has ended.
bool Exchanger::advance(Exchange exchange, Duration limit) {
  watch_.health().check();
  const Progress progress = transport_->wait(exchange, limit);
  const uint64_t before = done_;
  for (; done_ < progress.done; ++done_) unfinished_.pop_front();
  if (!progress.error.empty()) watch_.fail_broken(unfinished_.front().to, progress.error);
  return done_ > before;
}

// Until the oldest transfer ends. The verdict waits for a fresh answer, so a peer that is frozen or
// cut off altogether is left to the control channel, which knows better who is at fault.
void Exchanger::sit_out(Exchange exchange) {
  const Inquiry question = unfinished_.front();
  const Duration timeout = watch_.timeout();
  const Duration interval = std::min(kLongestBetweenQuestions, timeout / kFewestQuestions);
  uint64_t traffic = transport_->state_of(question.to).traffic;
  Duration quiet_since{}, next_question = interval;
  for (Stopwatch waited; !advance(exchange);) {
    const Duration now = waited.read();
    Escape::check(now);
    const LinkState link = transport_->state_of(question.to);
    const std::optional<bool> has_started = watch_.take_answer(question);
    if (std::exchange(traffic, link.traffic) != link.traffic || has_started == false) {
      quiet_since = now;
      next_question = now + interval;
    } else if (has_started && now - quiet_since >= timeout) {
      watch_.fail_stuck(question.to, link.trouble);
    } else if (now >= next_question) {
      watch_.ask(question);
      const Duration deadline = quiet_since + timeout;
      next_question = now < deadline ? std::min(now + interval, deadline) : now + interval;
    }
  }
}

}  // namespace perseus
