#include "control/link.h"

#include <sys/socket.h>

#include <cerrno>

namespace perseus {

void Link::hear(std::string_view bytes) {
  parser_.feed(bytes);
  silent_beats_ = 0;
}

void SocketLink::send(const Frame& frame) {
  unsent_ += encode(frame);
  flush();
}

void SocketLink::flush() {
  if (unsent_.empty()) return;
  const ssize_t sent = ::send(fd(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent >= 0) {
    unsent_.erase(0, sent);
  } else if (errno != EAGAIN && errno != EINTR) {
    unsent_.clear();  // receive() reports the broken link, after what the peer said last
  }
}

void SocketLink::receive() {
  char bytes[1 << 14];
  const ssize_t count = recv(fd(), bytes, sizeof bytes, MSG_DONTWAIT);
  is_closed_ = error_of_read(count) != 0;
  if (count > 0) hear({bytes, static_cast<size_t>(count)});
}

// Tickets are many, and nothing waits for their acknowledgement.
void StreamLink::send(const Frame& frame) {
  const auto bytes = std::make_shared<const std::string>(encode(frame));
  streams_.push(peer(), 0,
                {{static_cast<uint32_t>(bytes->size()), 0, frame.tickets.empty(), false, 0},
                 {bytes, reinterpret_cast<const std::byte*>(bytes->data())}});
  streams_.flush();
}

std::byte* StreamLink::place_for(size_t bytes) {
  placed_.resize(bytes);
  return reinterpret_cast<std::byte*>(placed_.data());
}

}  // namespace perseus
