#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "tcp/handshake.h"
#include "tcp/poller.h"
#include "tcp/sockets.h"
#include "tcp/stream.h"

namespace perseus {

// The sending end of a stream. It keeps each frame until that is acknowledged.
class Outgoing {
 public:
  struct Frame {
    FrameHeader header;
    std::shared_ptr<const std::byte> body;
  };

  // `on_change` follows an acknowledgement, and the end of a connection.
  Outgoing(Poller& poller, std::string_view secret, Handshake::Claim claim, Endpoint endpoint,
           std::function<void()> on_change);

  // Returns what acknowledged() will be once the frame has arrived.
  uint64_t push(Frame frame);
  // Writes as much as the connection takes, if there is one.
  void flush();

  bool wants_to_connect() const { return !socket_ && !frames_.empty() && !rests_; }
  void connect();
  // What is not acknowledged will go over the next connection.
  void disconnect();
  // Gives up on a connection that makes no progress.
  void tick();

  bool has_socket() const { return socket_.has_value(); }
  bool is_idle() const { return frames_.empty(); }
  uint64_t acknowledged() const { return acknowledged_; }
  // Rises while a long frame gets further than it has been.
  uint64_t progress() const { return progress_; }

  // Of the last attempt to connect, unless that has succeeded.
  const std::string& trouble() const { return trouble_; }
  bool was_refused() const { return was_refused_; }

 private:
  enum class Stage { kChallenge, kWelcome, kOpen };  // what it waits for

  bool has_unwritten() const { return next_ < frames_.size(); }
  void on_ready();
  void hear_challenge();
  void hear_welcome();
  void hear_acknowledgements();
  bool hear(size_t bytes);
  void acknowledge(uint64_t count);
  int ticks_to_connect() const;
  void fail(int error);

  Poller& poller_;
  Handshake handshake_;
  const Handshake::Claim claim_;
  const Endpoint endpoint_;
  const std::function<void()> on_change_;

  std::deque<Frame> frames_;
  uint64_t acknowledged_ = 0;

  std::optional<Poller::Entry> socket_;
  Stage stage_ = Stage::kChallenge;
  std::string heard_;
  size_t next_ = 0;    // the frame that is being written
  size_t offset_ = 0;  // in its header and body
  // Places in the stream's bytes. The peer's kernel has taken what is delivered.
  uint64_t first_byte_ = 0, written_ = 0, delivered_ = 0, most_delivered_ = 0;

  uint64_t progress_ = 0;
  int quiet_ticks_ = 0;
  int handshake_ticks_ = 0;  // of the last connection
  int attempts_ = 0;         // to connect since then
  int probes_ = 0;           // since the last acknowledgement, as is the next
  int doublings_ = 0;        // of the patience
  bool rests_ = false;       // until the next tick
  std::string trouble_;
  bool was_refused_ = false;
  bool was_cut_ = false;  // a connection has broken with frames on their way
};

}  // namespace perseus
