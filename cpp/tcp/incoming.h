#pragma once

#include <memory>

#include "tcp/poller.h"
#include "tcp/stream.h"

namespace perseus {

// The receiving end of a stream. It reads whatever comes, so no frame holds up those behind it.
class Incoming {
 public:
  Incoming(int peer, FrameSink& sink) : peer_(peer), sink_(sink) {}

  // The connection takes the place of any other. Its first frame is number received().
  void resume_on(std::unique_ptr<Poller::Entry> socket);
  void disconnect();
  // When the socket is readable. The connection may be over afterwards.
  void read();
  void acknowledge();

  bool has_socket() const { return socket_ != nullptr; }
  uint64_t received() const { return received_; }
  // Rises while a long frame gets further than it has been.
  uint64_t progress() const { return progress_; }

 private:
  void take(const std::byte* data, size_t bytes);
  void note_filled(size_t bytes);
  bool has_header() const { return filled_ >= sizeof header_; }
  size_t bytes_missing() const;
  std::byte* next_byte();

  const int peer_;
  FrameSink& sink_;
  std::unique_ptr<Poller::Entry> socket_;

  FrameHeader header_ = {};
  std::byte* body_ = nullptr;
  size_t filled_ = 0;       // of the two
  size_t most_filled_ = 0;  // over any connection

  uint64_t received_ = 0, acknowledged_ = 0;
  bool is_urgent_ = false;
  uint64_t progress_ = 0;
};

}  // namespace perseus
