#include "tcp/outgoing.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "support/meter.h"
#include "support/serial.h"

namespace perseus {
namespace {

// TCP's own retries come ever more rarely, so a new connection ends an outage sooner.
constexpr int kPatience = std::chrono::seconds(1) / kTick;
constexpr int kShortAttempt = kPatience / 4;
constexpr int kMostPatienceDoublings = 5;
constexpr int kMostProbes = 8;

constexpr size_t kFramesInWrite = 32;
constexpr size_t kAcknowledgementsInRead = 64;

}  // namespace

Outgoing::Outgoing(Poller& poller, std::string_view secret, Handshake::Claim claim,
                   Endpoint endpoint, std::function<void()> on_change)
    : poller_(poller),
      handshake_(secret),
      claim_(claim),
      endpoint_(std::move(endpoint)),
      on_change_(std::move(on_change)) {}

uint64_t Outgoing::push(Frame frame) {
  frames_.push_back(std::move(frame));
  return acknowledged_ + frames_.size();
}

void Outgoing::connect() {
  ++attempts_;
  try {
    socket_.emplace(poller_, start_connecting(endpoint_), [this] { on_ready(); });
  } catch (const std::system_error& error) {
    fail(error.code().value());
  }
}

void Outgoing::disconnect() {
  if (socket_) reset_on_close(socket_->fd());
  socket_.reset();
  stage_ = Stage::kChallenge;
  heard_.clear();
  next_ = offset_ = quiet_ticks_ = probes_ = 0;
  written_ = delivered_ = first_byte_;
}

void Outgoing::fail(int error) {
  was_cut_ |= stage_ == Stage::kOpen && !frames_.empty();
  if (stage_ != Stage::kOpen) {
    rests_ = true;
    was_refused_ = error == ECONNREFUSED;
    trouble_ = "connecting to port " + std::to_string(endpoint_.port) + " at " + endpoint_.address +
               ": " + std::generic_category().message(error);
  }
  disconnect();
  on_change_();
}

void Outgoing::tick() {
  rests_ = false;
  if (!socket_ || is_idle()) return;
  const bool is_open = stage_ == Stage::kOpen;
  const uint64_t delivered = written_ - (is_open ? bytes_queued(socket_->fd()) : 0);
  if (std::exchange(delivered_, delivered) != delivered) quiet_ticks_ = 0;
  progress_ +=
      delivered > most_delivered_ && frames_.front().header.bytes > FrameHeader::kShortBytes;
  most_delivered_ = std::max(most_delivered_, delivered);
  if (++quiet_ticks_ < kShortAttempt) return;

  // A kernel answers at once. The peer's thread may only be slow, and then needs longer each time.
  if (is_connected(socket_->fd())) {
    if (quiet_ticks_ < (kPatience + handshake_ticks_) << doublings_) return;
    if (is_open && delivered == written_ && ++probes_ <= kMostProbes) {
      push({{0, 0, true, true, 0}, nullptr});
      quiet_ticks_ = 0;
      return flush();
    }
    doublings_ = std::min(doublings_ + 1, kMostPatienceDoublings);
  } else if (quiet_ticks_ < ticks_to_connect()) {
    return;
  }
  fail(ETIMEDOUT);
  rests_ = false;
}

// Most attempts are short, so as to notice soon that the link is back. Every fourth is long, in
// case its queues are.
int Outgoing::ticks_to_connect() const {
  if (attempts_ % 4 != 0) return kShortAttempt + std::min(handshake_ticks_, 4 * kPatience);
  return attempts_ == 4 ? 2 * kPatience : 4 * kPatience;
}

void Outgoing::on_ready() {
  switch (stage_) {
    case Stage::kChallenge:
      return hear_challenge();
    case Stage::kWelcome:
      return hear_welcome();
    case Stage::kOpen:
      hear_acknowledgements();
      return flush();
  }
}

// Returns whether `heard_` has so many bytes.
bool Outgoing::hear(size_t bytes) {
  if (const int error = receive_up_to(socket_->fd(), heard_, bytes)) fail(error);
  return heard_.size() == bytes;
}

void Outgoing::hear_challenge() {
  if (!hear(Handshake::kNonceBytes)) return;
  stage_ = Stage::kWelcome;
  const std::string hello = handshake_.hello(std::exchange(heard_, {}), claim_);
  if (!send_whole(socket_->fd(), hello)) fail(ECONNRESET);
}

void Outgoing::hear_welcome() {
  if (!hear(Handshake::kWelcomeBytes)) return;
  const auto received = handshake_.check_welcome(std::exchange(heard_, {}));
  if (!received) return fail(ECONNREFUSED);  // another program has the port by now
  stage_ = Stage::kOpen;
  trouble_.clear();
  was_refused_ = false;
  meter().reconnects += std::exchange(was_cut_, false);
  handshake_ticks_ = std::min(std::exchange(quiet_ticks_, 0), 8 * kPatience);
  attempts_ = 0;
  acknowledge(*received);
  written_ = delivered_ = first_byte_;
  flush();
}

void Outgoing::hear_acknowledgements() {
  hear(kAcknowledgementsInRead * sizeof(uint64_t));
  const size_t whole = heard_.size() / sizeof(uint64_t) * sizeof(uint64_t);
  if (whole == 0) return;
  Reader latest(std::string_view(heard_).substr(whole - sizeof(uint64_t)));
  const auto count = latest.number<uint64_t>();
  heard_.erase(0, whole);
  acknowledge(count);
}

void Outgoing::acknowledge(uint64_t count) {
  if (count < acknowledged_ || count - acknowledged_ > frames_.size()) {
    throw std::runtime_error("a peer has acknowledged frames that were never sent");
  }
  const size_t arrived = count - std::exchange(acknowledged_, count);
  if (arrived == 0) return;
  for (size_t i = 0; i < arrived; ++i, frames_.pop_front()) {
    first_byte_ += sizeof(FrameHeader) + frames_.front().header.bytes;
  }
  next_ -= std::min(next_, arrived);
  quiet_ticks_ = probes_ = doublings_ = 0;
  on_change_();
}

void Outgoing::flush() {
  if (stage_ != Stage::kOpen) return;
  while (has_unwritten()) {
    iovec parts[2 * kFramesInWrite];
    msghdr message = {};
    message.msg_iov = parts;
    size_t skipped = offset_, offered = 0;
    const auto offer = [&](const void* data, size_t bytes) {
      const size_t old = std::min(skipped, bytes);
      skipped -= old;
      offered += bytes - old;
      parts[message.msg_iovlen++] = {static_cast<char*>(const_cast<void*>(data)) + old,
                                     bytes - old};
    };
    for (size_t i = next_; i < std::min(frames_.size(), next_ + kFramesInWrite); ++i) {
      offer(&frames_[i].header, sizeof(FrameHeader));
      offer(frames_[i].body.get(), frames_[i].header.bytes);
    }
    const ssize_t sent = sendmsg(socket_->fd(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) return fail(errno);
    if (sent < 0) break;
    written_ += sent;
    for (offset_ += sent; has_unwritten(); ++next_) {
      const size_t length = sizeof(FrameHeader) + frames_[next_].header.bytes;
      if (offset_ < length) break;
      offset_ -= length;
    }
    if (static_cast<size_t>(sent) < offered) break;
  }
  socket_->listen_for(has_unwritten() ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

}  // namespace perseus
