#include "control/control.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <sstream>

#include "support/stopwatch.h"
#include "support/threads.h"

namespace perseus {
namespace {

constexpr Duration kLongestBeatInterval = std::chrono::seconds(1);
constexpr int kFewestBeatsInTimeout = 5;
constexpr Duration kPauseForRoom = std::chrono::milliseconds(1);
constexpr Duration kLastFlush = std::chrono::seconds(1);

int whole_milliseconds(Duration duration) {
  const auto count = std::chrono::ceil<std::chrono::milliseconds>(duration).count();
  return static_cast<int>(std::max<decltype(+count)>(count, 0));
}

}  // namespace

Control::Control(const Topology& topology, std::vector<Link> links, Board& board, Health& health,
                 const Wakeup& wakeup, Duration timeout, Hooks hooks)
    : topology_(topology),
      links_(std::move(links)),
      board_(board),
      health_(health),
      wakeup_(wakeup),
      timeout_(timeout),
      beat_interval_(std::min(kLongestBeatInterval, timeout / kFewestBeatsInTimeout)),
      hooks_(std::move(hooks)),
      relays_(topology.host_count() > 1 && topology.local_rank() == 0) {
  if (relays_ && topology.rank() == 0) {
    host_tally_memory_ = std::make_unique<Mapping>(Tally::bytes_needed(topology.host_count()));
    host_tally_.emplace(host_tally_memory_->data(), topology.host_count(), &Ticket::hosts_needed);
  }
  thread_ = start_thread("perseus-control", [this] { run(); });
}

Control::~Control() {
  stopping_.store(true);
  wakeup_.ring();
  thread_.join();
}

void Control::run() {
  try {
    serve();
  } catch (const JobError& error) {
    health_.fail(error.failure);
  } catch (const std::exception& error) {
    health_.fail_here(error);
  }
  if (health_.failed()) {
    for (Link& link : links_) link.send({Frame::kFailure, {}, health_.cause()});
    hooks_.on_failure();
  }
  Stopwatch flushing;
  for (Link& link : links_) {
    pollfd writable{link.fd(), POLLOUT, 0};
    while (link.has_unsent() && flushing.read() < kLastFlush) {
      poll(&writable, 1, whole_milliseconds(kWatchInterval));
      link.flush();
    }
  }
}

void Control::serve() {
  auto next_beat = Clock::now();
  while (!stopping_.load() && !health_.failed()) {
    const bool reported = !relays_ || report_ready();
    if (host_tally_) decide();
    while (!unpublished_.empty() && board_.try_publish(unpublished_.front()))
      unpublished_.pop_front();
    if (Clock::now() >= next_beat) {
      beat();
      next_beat = Clock::now() + beat_interval_;
    }
    const Duration pause = unpublished_.empty() ? next_beat - Clock::now() : kPauseForRoom;
    wait_for_events(reported ? pause : Duration::zero());
  }
}

void Control::wait_for_events(Duration limit) {
  std::vector<pollfd> watched;
  for (const Link& link : links_) {
    watched.push_back(
        {link.fd(), static_cast<short>(POLLIN | (link.has_unsent() ? POLLOUT : 0)), 0});
  }
  watched.push_back({wakeup_.fd(), POLLIN, 0});
  if (relays_) watched.push_back({board_.wake_fd(), POLLIN, 0});
  if (poll(watched.data(), watched.size(), whole_milliseconds(limit)) <= 0) return;
  for (size_t i = 0; i < watched.size(); ++i) {
    if (!watched[i].revents) continue;
    if (i < links_.size()) {
      links_[i].flush();
      receive(links_[i]);
    } else {
      eventfd_t ignored;
      eventfd_read(watched[i].fd, &ignored);
    }
  }
}

void Control::receive(Link& link) {
  if (!link.receive()) {
    throw JobError(Failure::of(Failure::kLost, topology_, link.peer(),
                               "is gone: its process ended or its link broke"));
  }
  try {
    while (const auto frame = link.next_frame()) {
      if (frame->type == Frame::kHeartbeat) continue;
      if (frame->type == Frame::kFailure) throw JobError(frame->failure);
      if (!is_remote(link) || (frame->type == Frame::kReady) != host_tally_.has_value()) {
        throw BadFrame("tickets that are not meant for " + topology_.who(topology_.rank()));
      }
      if (host_tally_) {
        for (const Ticket& ticket : frame->tickets) host_tally_->add(ticket);
      } else {
        publish(frame->tickets);
      }
    }
  } catch (const BadFrame& error) {
    throw JobError(
        Failure::of(Failure::kFailed, topology_, link.peer(), std::string("sent ") + error.what()));
  }
}

// Silence is counted in this thread's own beats, not by the clock, so that a job that is suspended
// and resumed as a whole carries on.
void Control::beat() {
  for (Link& link : links_) {
    if (link.count_silence() * beat_interval_ >= timeout_) {
      std::ostringstream cause;
      cause << "is frozen or cut off: nothing was heard from it for " << to_seconds(timeout_)
            << " s (GLOO_TIMEOUT_SECONDS)";
      throw JobError(Failure::of(Failure::kSilent, topology_, link.peer(), cause.str()));
    }
    if (!link.has_unsent()) link.send({Frame::kHeartbeat});
  }
}

bool Control::report_ready() {
  std::vector<Ticket> ready;
  if (!board_.try_take_ready(ready)) return false;
  if (host_tally_) {
    for (const Ticket& ticket : ready) host_tally_->add(ticket);
  } else {
    send_between_hosts(Frame::kReady, ready);
  }
  return true;
}

void Control::decide() {
  if (!host_tally_->has_ready() || hooks_.lanes_are_full()) return;
  std::vector<Ticket> decided;
  host_tally_->take_ready(decided);
  send_between_hosts(Frame::kDecided, decided);
}

// A frame of decisions is a batch, here as on the hosts that receive it.
void Control::send_between_hosts(Frame::Type type, const std::vector<Ticket>& tickets) {
  for (size_t first = 0; first < tickets.size(); first += Frame::kMostTickets) {
    const size_t end = std::min(tickets.size(), first + Frame::kMostTickets);
    const Frame frame{type, {tickets.begin() + first, tickets.begin() + end}};
    for (Link& link : links_) {
      if (is_remote(link)) link.send(frame);
    }
    if (type == Frame::kDecided) publish(frame.tickets);
  }
}

void Control::publish(const std::vector<Ticket>& batch) {
  if (!unpublished_.empty() || !board_.try_publish(batch)) unpublished_.push_back(batch);
}

bool Control::is_remote(const Link& link) const {
  return topology_.host_of(link.peer()) != topology_.host();
}

}  // namespace perseus
