#pragma once

#include <string>

#include "control/frames.h"
#include "support/descriptor.h"

namespace perseus {

// A connected, authenticated socket to another rank. No call blocks.
class Link {
 public:
  Link(int peer, int fd) : peer_(peer), socket_(Descriptor::duplicate(fd)) {}

  int peer() const { return peer_; }
  int fd() const { return socket_.get(); }

  // What the socket does not take at once waits for flush().
  void send(const Frame& frame);
  bool has_unsent() const { return !unsent_.empty(); }
  void flush();

  // Reads what has arrived. Returns false once the peer has closed its end.
  bool receive();
  std::optional<Frame> next_frame() { return parser_.next(); }

  // Counts a heartbeat interval; returns how many have passed since the peer last sent anything.
  int count_silence() { return silent_beats_++; }

 private:
  int peer_;
  Descriptor socket_;
  std::string unsent_;
  FrameParser parser_;
  int silent_beats_ = 0;
};

}  // namespace perseus
