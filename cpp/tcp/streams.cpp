#include "tcp/streams.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace perseus {
namespace {

constexpr int kTicksForCaller = std::chrono::minutes(1) / kTick;

Descriptor new_timer() {
  return adopt_or_throw(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC),
                        "making a timer");
}

void repeat_every(int timer, std::chrono::nanoseconds period) {
  const itimerspec times{{0, period.count()}, {0, period.count()}};
  timerfd_settime(timer, 0, &times, nullptr);
}

// Calls `visit` for each stream with the peer, until it returns true.
template <typename Map, typename Visit>
bool any_with(const Map& streams, int peer, Visit visit) {
  return std::any_of(streams.lower_bound({peer, 0}), streams.lower_bound({peer + 1, 0}),
                     [&](const auto& entry) { return std::invoke(visit, entry.second); });
}

}  // namespace

Streams::Streams(TcpWiring wiring, FrameSink& sink)
    : wiring_(std::move(wiring)), sink_(sink), timer_(poller_, new_timer(), [this] { tick(); }) {
  for (const int fd : wiring_.listeners) {
    Poller::Entry& listener = listeners_.emplace_back(poller_, Descriptor::duplicate(fd), nullptr);
    fcntl(listener.fd(), F_SETFL, O_NONBLOCK);
    listener.hand_to([this, &listener] { accept_from(listener); });
  }
}

void Streams::serve() {
  poller_.dispatch();
  flush();
}

std::pair<const Outgoing*, uint64_t> Streams::push(int peer, int index, Outgoing::Frame frame) {
  auto found = outgoing_.find({peer, index});
  if (found == outgoing_.end()) {
    const Key key{peer, index};
    const auto on_change = [this, key] {
      review(outgoing_.at(key));
      if (!outgoing_.at(key).has_socket()) sink_.on_break(key.first);
    };
    found =
        outgoing_
            .try_emplace(key, poller_, wiring_.secret, Handshake::Claim{wiring_.rank, peer, index},
                         wiring_.peers.at(peer).at(index), on_change)
            .first;
  }
  Outgoing& stream = found->second;
  // Where sockets are short, an acknowledgement frees one for another stream.
  frame.header.urgent |= connected_.size() + waiting_.size() >= wiring_.most_sockets;
  const uint64_t count = stream.push(std::move(frame));
  if (unflushed_.empty() || unflushed_.back() != &stream) unflushed_.push_back(&stream);
  stream.has_socket() ? connected_.touch(stream) : review(stream);
  keep_ticking();
  return {&stream, count};
}

void Streams::flush() {
  for (Outgoing* stream : unflushed_) stream->flush();
  unflushed_.clear();
  connect_waiting();
}

void Streams::review(Incoming& stream) {
  stream.has_socket() ? accepted_.add(stream) : accepted_.remove(stream);
}

void Streams::review(Outgoing& stream) {
  stream.has_socket() ? connected_.add(stream) : connected_.remove(stream);
  stream.wants_to_connect() ? waiting_.add(stream) : waiting_.remove(stream);
}

void Streams::connect_waiting() {
  while (waiting_.size() > 0) {
    if (connected_.size() >= wiring_.most_sockets) {
      const auto idle =
          std::find_if(connected_.begin(), connected_.end(), std::mem_fn(&Outgoing::is_idle));
      if (idle == connected_.end()) return;
      Outgoing& victim = **idle;
      victim.disconnect();
      review(victim);
    }
    Outgoing& next = **waiting_.begin();
    next.connect();
    review(next);
  }
}

void Streams::accept_from(Poller::Entry& listener) {
  keep_ticking();
  const int fd = accept4(listener.fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0) {
    if (errno == EAGAIN || errno == ECONNABORTED) return;
    trouble_with_callers_ = "accepting a connection: " + std::generic_category().message(errno);
    return listener.listen_for(0);  // until the next tick
  }
  auto socket = std::make_unique<Poller::Entry>(poller_, Descriptor::adopt(fd), nullptr);
  trouble_with_callers_.clear();
  make_room_for_caller();
  send_without_delay(fd);
  const auto caller =
      callers_.insert(callers_.end(), {std::move(socket), Handshake(wiring_.secret)});
  caller->socket->hand_to([this, caller] { hear(caller); });
  if (!send_whole(fd, caller->handshake.challenge())) callers_.erase(caller);
}

// Callers get half of the room at least, and strangers among them cannot take more from streams.
void Streams::make_room_for_caller() {
  if (accepted_.size() + callers_.size() < wiring_.most_sockets) return;
  if (accepted_.size() <= callers_.size()) return callers_.pop_front();
  Incoming& victim = **accepted_.begin();
  victim.acknowledge();
  victim.disconnect();
  review(victim);
}

void Streams::hear(std::list<Caller>::iterator place) {
  const int error = receive_up_to(place->socket->fd(), place->heard, Handshake::kHelloBytes);
  if (!error && place->heard.size() < Handshake::kHelloBytes) return;
  Caller caller = std::move(*place);
  callers_.erase(place);
  const auto claim = error ? std::nullopt : caller.handshake.check_hello(caller.heard);
  if (!claim || claim->to != wiring_.rank || !wiring_.peers.count(claim->from)) return;
  auto& stream =
      incoming_.try_emplace({claim->from, claim->index}, claim->from, sink_).first->second;
  if (!send_whole(caller.socket->fd(), caller.handshake.welcome(stream.received()))) return;
  caller.socket->hand_to([this, &stream] {
    accepted_.touch(stream);
    keep_ticking();
    stream.read();
    if (!stream.has_socket()) review(stream);
  });
  stream.resume_on(std::move(caller.socket));
  accepted_.add(stream);
  accepted_.touch(stream);
}

void Streams::keep_ticking() {
  if (!std::exchange(is_ticking_, true)) repeat_every(timer_.fd(), kTick);
}

void Streams::tick() {
  uint64_t expirations;
  if (read(timer_.fd(), &expirations, sizeof expirations) < 0) return;
  for (Poller::Entry& listener : listeners_) listener.listen_for(EPOLLIN);
  for (Caller& caller : callers_) ++caller.ticks;
  while (!callers_.empty() && callers_.front().ticks > kTicksForCaller) callers_.pop_front();
  for (auto& [key, stream] : incoming_) {
    stream.acknowledge();
    review(stream);
  }
  is_ticking_ = !callers_.empty();
  for (auto& [key, stream] : outgoing_) {
    stream.tick();
    is_ticking_ |= !stream.is_idle();
    review(stream);
  }
  if (!is_ticking_) repeat_every(timer_.fd(), {});
}

bool Streams::has_unacknowledged(int peer) const {
  return any_with(outgoing_, peer, std::not_fn(&Outgoing::is_idle));
}

bool Streams::is_gone(int peer) const {
  return any_with(outgoing_, peer, &Outgoing::was_refused) &&
         !any_with(incoming_, peer, &Incoming::has_socket);
}

uint64_t Streams::traffic(int peer) const {
  uint64_t total = 0;
  any_with(incoming_, peer, [&](const Incoming& each) { return total += each.progress(), false; });
  any_with(outgoing_, peer, [&](const Outgoing& each) { return total += each.progress(), false; });
  return total;
}

std::string Streams::trouble(int peer) const {
  std::string text;
  any_with(outgoing_, peer, [&](const Outgoing& each) { return !(text = each.trouble()).empty(); });
  return trouble_with_callers_.empty() ? text : trouble_with_callers_;
}

}  // namespace perseus
