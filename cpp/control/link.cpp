#include "control/link.h"

#include <sys/socket.h>

#include <cerrno>

namespace perseus {
namespace {

bool should_retry_later() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

void Link::send(const Frame& frame) {
  unsent_ += encode(frame);
  flush();
}

void Link::flush() {
  if (unsent_.empty()) return;
  const ssize_t sent = ::send(fd(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent >= 0) {
    unsent_.erase(0, sent);
  } else if (!should_retry_later()) {
    unsent_.clear();  // receive() reports the broken link, after what the peer said last
  }
}

bool Link::receive() {
  char bytes[1 << 14];
  const ssize_t count = recv(fd(), bytes, sizeof bytes, MSG_DONTWAIT);
  if (count <= 0) return count < 0 && should_retry_later();
  parser_.feed({bytes, static_cast<size_t>(count)});
  silent_beats_ = 0;
  return true;
}

}  // namespace perseus
