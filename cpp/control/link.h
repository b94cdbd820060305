#pragma once

#include <string>

#include "control/frames.h"
#include "support/descriptor.h"
#include "tcp/streams.h"

namespace perseus {

// An authenticated link to a neighbour in the control tree. No call blocks.
class Link {
 public:
  explicit Link(int peer) : peer_(peer) {}
  virtual ~Link() = default;

  int peer() const { return peer_; }

  virtual void send(const Frame& frame) = 0;
  virtual bool has_unsent() const = 0;
  std::optional<Frame> next_frame() { return parser_.next(); }

  // The peer has closed its end, and all that it said before has arrived.
  virtual bool is_gone() const = 0;
  // Why the peer may not be hearing this rank.
  virtual std::string trouble() const { return {}; }

  // Counts a heartbeat interval; returns how many have passed since the peer last sent anything.
  int count_silence() { return silent_beats_++; }
  bool seems_silent() const { return silent_beats_ > 2; }

 protected:
  void hear(std::string_view bytes);

 private:
  int peer_;
  FrameParser parser_;
  int silent_beats_ = 0;
};

// Over a socket that cannot break while both ends live, as inside a host.
class SocketLink final : public Link {
 public:
  SocketLink(int peer, int fd) : Link(peer), socket_(Descriptor::duplicate(fd)) {}

  int fd() const { return socket_.get(); }

  // What the socket does not take at once waits for flush().
  void send(const Frame& frame) override;
  bool has_unsent() const override { return !unsent_.empty(); }
  bool is_gone() const override { return is_closed_; }

  void flush();
  void receive();

 private:
  Descriptor socket_;
  std::string unsent_;
  bool is_closed_ = false;
};

// Over a stream each way, which outlasts a reset or an outage.
class StreamLink final : public Link {
 public:
  StreamLink(int peer, Streams& streams) : Link(peer), streams_(streams) {}

  void send(const Frame& frame) override;
  bool has_unsent() const override { return streams_.has_unacknowledged(peer()); }
  bool is_gone() const override { return streams_.is_gone(peer()); }
  std::string trouble() const override { return streams_.trouble(peer()); }

  std::byte* place_for(size_t bytes);
  void take_placed() { hear(placed_); }

 private:
  Streams& streams_;
  std::string placed_;
};

}  // namespace perseus
