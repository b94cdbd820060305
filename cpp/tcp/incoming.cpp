#include "tcp/incoming.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "support/serial.h"
#include "tcp/sockets.h"

namespace perseus {
namespace {

constexpr size_t kLookahead = 4096;  // so that short frames take one read together
constexpr int kReadsInTurn = 8;      // before the other sockets have theirs

}  // namespace

void Incoming::resume_on(std::unique_ptr<Poller::Entry> socket) {
  disconnect();
  socket_ = std::move(socket);
  acknowledged_ = received_;
}

void Incoming::disconnect() {
  if (!socket_) return;
  reset_on_close(socket_->fd());
  socket_.reset();
  filled_ = 0;
  sink_.on_break(peer_);
}

void Incoming::read() {
  for (int turn = 0; turn < kReadsInTurn && socket_; ++turn) {
    std::byte ahead[kLookahead];
    const size_t missing = bytes_missing();
    iovec parts[] = {{next_byte(), missing}, {ahead, sizeof ahead}};
    msghdr message = {};
    message.msg_iov = parts;
    message.msg_iovlen = std::size(parts);
    const ssize_t result = recvmsg(socket_->fd(), &message, MSG_DONTWAIT);
    if (error_of_read(result)) return disconnect();
    const size_t count = std::max<ssize_t>(result, 0);
    try {
      note_filled(std::min(count, missing));
      if (count > missing) take(ahead, count - missing);
    } catch (const std::exception&) {
      disconnect();  // the frame may have no place
      throw;
    }
    if (count < missing + sizeof ahead) break;
  }
  if (std::exchange(is_urgent_, false)) acknowledge();
}

size_t Incoming::bytes_missing() const {
  return sizeof header_ + (has_header() ? header_.bytes : 0) - filled_;
}

std::byte* Incoming::next_byte() {
  return has_header() ? body_ + (filled_ - sizeof header_)
                      : reinterpret_cast<std::byte*>(&header_) + filled_;
}

void Incoming::take(const std::byte* data, size_t bytes) {
  for (size_t count; bytes > 0; data += count, bytes -= count) {
    count = std::min(bytes, bytes_missing());
    std::memcpy(next_byte(), data, count);
    note_filled(count);
  }
}

void Incoming::note_filled(size_t bytes) {
  const bool had_header = has_header();
  filled_ += bytes;
  if (!has_header()) return;
  if (!had_header && header_.bytes > 0) {
    if (header_.bytes > FrameHeader::kMostBytes) {
      throw std::runtime_error("a peer has sent a frame of " + std::to_string(header_.bytes) +
                               " bytes");
    }
    body_ = sink_.place_for(peer_, header_);
  }
  progress_ += header_.bytes > FrameHeader::kShortBytes && filled_ > most_filled_;
  most_filled_ = std::max(most_filled_, filled_);
  if (bytes_missing() > 0) return;
  filled_ = most_filled_ = 0;
  ++received_;
  is_urgent_ |= header_.urgent;
  if (!header_.is_probe) sink_.on_frame(peer_, header_);
}

// If the socket is too full even for this, the next handshake tells the count.
void Incoming::acknowledge() {
  if (!socket_ || std::exchange(acknowledged_, received_) == received_) return;
  Writer count;
  count.number(received_);
  if (!send_whole(socket_->fd(), count.bytes())) disconnect();
}

}  // namespace perseus
