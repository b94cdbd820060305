#include "monitor/host_clocks.h"

#include "support/serial.h"

namespace perseus {
namespace {

constexpr int kTripsToSettle = 16;
// Two quartz clocks drift apart by up to 50 microseconds a second. An estimate loses as much as if
// its round trip grew by twice that.
constexpr int kAgePerRoundTrip = 10'000;

std::string time_in_bytes() {
  Writer writer;
  writer.number(Clock::now().time_since_epoch().count());
  return writer.bytes();
}

}  // namespace

HostClocks::HostClocks(const Topology& topology, Mail& mail)
    : topology_(topology), mail_(mail), estimates_(topology.host_count()) {
  mail.subscribe(Letter::kClockQuestion, [this](int from, const std::string& body) {
    mail_.send(from, Letter::kClockAnswer, body + time_in_bytes());
  });
  mail.subscribe(Letter::kClockAnswer,
                 [this](int from, const std::string& body) { note_answer(from, body); });
  estimates_[topology.host()].trips = kTripsToSettle;
}

void HostClocks::measure() {
  for (int host = 1; host < topology_.host_count(); ++host) ask(topology_.ranks_on(host)[0]);
}

void HostClocks::ask(int leader) { mail_.send(leader, Letter::kClockQuestion, time_in_bytes()); }

void HostClocks::note_answer(int leader, const std::string& body) {
  const auto now = Clock::now();
  Reader in(body);
  const Clock::time_point asked{Duration(in.number<Duration::rep>())};
  const Clock::time_point theirs{Duration(in.number<Duration::rep>())};
  const Duration round_trip = now - asked;
  std::lock_guard lock(mutex_);
  Estimate& best = estimates_[topology_.host_of(leader)];
  if (best.trips == 0 || round_trip <= best.round_trip + (now - best.made_at) / kAgePerRoundTrip) {
    best = {theirs - (asked + round_trip / 2), round_trip, now, best.trips};
  }
  if (++best.trips < kTripsToSettle) ask(leader);
}

std::optional<Duration> HostClocks::lead_of(int host) {
  std::lock_guard lock(mutex_);
  return estimates_[host].trips > 0 ? std::optional(estimates_[host].lead) : std::nullopt;
}

bool HostClocks::is_settled(int host) {
  std::lock_guard lock(mutex_);
  return estimates_[host].trips >= kTripsToSettle;
}

}  // namespace perseus
