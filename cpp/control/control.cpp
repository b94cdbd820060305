#include "control/control.h"

#include <algorithm>
#include <sstream>

#include "support/threads.h"

namespace perseus {
namespace {

constexpr Duration kLongestBeatInterval = std::chrono::seconds(1);
constexpr int kFewestBeatsInTimeout = 10;
constexpr Duration kPauseForRoom = std::chrono::milliseconds(1);

// The job is over by then, and a peer that hears nothing finds the link closed.
template <typename Step>
void if_possible(Step step) {
  try {
    step();
  } catch (const std::exception&) {
  }
}

}  // namespace

Control::Control(const Topology& topology, const LinkWiring& links, Board& board, Health& health,
                 Watch& watch, Mail& mail, const Wakeup& wakeup, Hooks hooks)
    : topology_(topology),
      links_(links),
      board_(board),
      health_(health),
      watch_(watch),
      mail_(mail),
      wakeup_(wakeup),
      beat_interval_(std::min(kLongestBeatInterval, watch.timeout() / kFewestBeatsInTimeout)),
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
  mail_.close();
  if (health_.failed()) {
    if_possible([this] {
      for (const auto& [peer, link] : links_) link->send({Frame::kFailure, {}, health_.cause()});
    });
    hooks_.on_failure();
  }
  if_possible([this] { links_.flush(); });
  links_.close();
}

void Control::serve() {
  auto next_beat = Clock::now();
  while (!stopping_.load() && !health_.failed()) {
    const bool reported = !relays_ || report_ready();
    if (host_tally_) decide();
    while (!unpublished_.empty() && board_.try_publish(unpublished_.front()))
      unpublished_.pop_front();
    for (const Inquiry& inquiry : watch_.take_outgoing()) route(inquiry);
    for (const Letter& letter : mail_.take_outgoing()) route(letter);
    if (Clock::now() >= next_beat) {
      beat();
      next_beat = Clock::now() + beat_interval_;
    }
    const Duration pause = unpublished_.empty() ? next_beat - Clock::now() : kPauseForRoom;
    wait_for_events(reported ? pause : Duration::zero());
  }
}

void Control::wait_for_events(Duration limit) {
  for (Link* link : links_.wait(limit, {wakeup_.fd(), relays_ ? board_.wake_fd() : -1}))
    receive(*link);
}

void Control::receive(Link& link) {
  try {
    while (const auto frame = link.next_frame()) {
      if (frame->type == Frame::kHeartbeat) continue;
      if (frame->type == Frame::kFailure) throw JobError(frame->failure);
      if (frame->type == Frame::kInquiry) {
        route(frame->inquiry);
        continue;
      }
      if (frame->type == Frame::kLetter) {
        route(frame->letter);
        continue;
      }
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
  if (link.is_gone()) {
    throw JobError(Failure::of(Failure::kLost, topology_, link.peer(),
                               "is gone: its process ended or its link broke"));
  }
}

void Control::route(const Inquiry& inquiry) {
  if (inquiry.to == topology_.rank()) return watch_.receive(inquiry);
  link_towards(inquiry.to).send({Frame::kInquiry, {}, {}, inquiry});
}

void Control::route(const Letter& letter) {
  if (letter.to == topology_.rank()) return mail_.receive(letter);
  link_towards(letter.to).send({Frame::kLetter, {}, {}, {}, letter});
}

Link& Control::link_towards(int rank) {
  const int me = topology_.rank();
  const int leader = topology_.ranks_on(topology_.host_of(rank))[0];
  const int down = leader == me ? rank : leader;
  const int up = topology_.local_rank() == 0 ? 0 : topology_.ranks_on(topology_.host())[0];
  return links_.at(leader == me || me == 0 ? down : up);
}

// Silence is counted in this thread's own beats, not by the clock, so that a job that is suspended
// and resumed as a whole carries on.
void Control::beat() {
  for (const auto& [peer, link] : links_) {
    if (link->count_silence() * beat_interval_ >= watch_.timeout()) {
      std::ostringstream cause;
      cause << "is frozen or cut off: nothing was heard from it for "
            << to_seconds(watch_.timeout()) << " s (GLOO_TIMEOUT_SECONDS)";
      if (const std::string trouble = link->trouble(); !trouble.empty()) cause << "; " << trouble;
      throw JobError(Failure::of(Failure::kSilent, topology_, peer, cause.str()));
    }
    if (!link->has_unsent()) link->send({Frame::kHeartbeat});
  }
}

bool Control::report_ready() {
  std::vector<Ticket> ready;
  if (!board_.try_take_ready(ready)) return false;
  // What concerns this host alone is decided here, and so costs no round trip to rank 0.
  const auto own = std::stable_partition(
      ready.begin(), ready.end(), [](const Ticket& ticket) { return !ticket.is_for_one_host(); });
  for (auto first = own; first != ready.end();) {
    const auto end = first + std::min<size_t>(ready.end() - first, Frame::kMostTickets);
    publish({std::exchange(first, end), end});
  }
  ready.erase(own, ready.end());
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
    for (const auto& [peer, link] : links_) {
      if (is_remote(*link)) link->send(frame);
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
