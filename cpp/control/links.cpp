#include "control/links.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "support/stopwatch.h"

namespace perseus {
namespace {

constexpr Duration kLastFlush = std::chrono::seconds(1);

int whole_milliseconds(Duration duration) {
  const auto count = std::chrono::ceil<std::chrono::milliseconds>(duration).count();
  return static_cast<int>(std::max<decltype(+count)>(count, 0));
}

}  // namespace

Links::Links(const LinkWiring& wiring) {
  for (const auto& [peer, fd] : wiring.sockets) {
    auto link = std::make_unique<SocketLink>(peer, fd);
    sockets_.push_back(link.get());
    all_[peer] = std::move(link);
  }
  if (!wiring.streams) return;
  streams_.emplace(*wiring.streams, static_cast<FrameSink&>(*this));
  for (const auto& [peer, endpoints] : wiring.streams->peers) {
    all_[peer] = std::make_unique<StreamLink>(peer, *streams_);
  }
}

std::vector<Link*> Links::wait(Duration limit, std::array<int, 2> events) {
  std::vector<pollfd> watched;
  for (const SocketLink* link : sockets_) {
    const auto wanted = static_cast<short>(POLLIN | (link->has_unsent() ? POLLOUT : 0));
    watched.push_back({link->is_gone() ? -1 : link->fd(), wanted, 0});
  }
  for (int fd : {events[0], events[1], streams_ ? streams_->fd() : -1}) {
    watched.push_back({fd, POLLIN, 0});
  }
  poll(watched.data(), watched.size(), broken_.empty() ? whole_milliseconds(limit) : 0);
  auto next = watched.begin();
  for (SocketLink* link : sockets_) {
    if (!next++->revents) continue;
    link->flush();
    link->receive();
    stirred_.push_back(link);
  }
  for (int fd : events) {
    eventfd_t ignored;
    if (next++->revents) eventfd_read(fd, &ignored);
  }
  if (next->revents) streams_->serve();
  // Connecting again tells a reset from a process that has ended.
  for (int peer : std::exchange(broken_, {})) {
    if (!at(peer).has_unsent()) at(peer).send({Frame::kHeartbeat});
    stirred_.push_back(&at(peer));
  }
  return std::exchange(stirred_, {});
}

void Links::flush() {
  const auto is_awaited = [](const auto& entry) {
    const Link& link = *entry.second;
    return link.has_unsent() && !link.is_gone() && !link.seems_silent();
  };
  for (const auto& [peer, link] : all_) {
    if (link->has_unsent()) link->send({Frame::kHeartbeat});  // which is acknowledged at once
  }
  for (Stopwatch waited; std::any_of(begin(), end(), is_awaited) && waited.read() < kLastFlush;) {
    wait(kWatchInterval, {-1, -1});
  }
}

std::byte* Links::place_for(int peer, const FrameHeader& header) {
  return static_cast<StreamLink&>(at(peer)).place_for(header.bytes);
}

void Links::on_frame(int peer, const FrameHeader&) {
  static_cast<StreamLink&>(at(peer)).take_placed();
  stirred_.push_back(&at(peer));
}

}  // namespace perseus
