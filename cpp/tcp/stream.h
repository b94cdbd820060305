#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

// A stream carries frames from one rank to another, in order and once each, over as many TCP
// connections as it takes. The sender connects. The receiver acknowledges with the count of whole
// frames that it has, and a new connection resumes from there.
namespace perseus {

// Streams count time in ticks, so the time for which a job is suspended does not count.
constexpr std::chrono::milliseconds kTick{50};

struct FrameHeader {
  static constexpr uint32_t kMostBytes = 1 << 20;
  // Only a longer frame shows progress before it is whole. Short ones could else hide a dead stream
  // for ever, by trickling on another.
  static constexpr uint32_t kShortBytes = 32 << 10;

  uint32_t bytes;         // of the body, which follows
  uint32_t tag : 30;      // this and the number mean nothing to the stream
  uint32_t urgent : 1;    // it is acknowledged at once, and not at the next tick
  uint32_t is_probe : 1;  // it only tries the connection, and no sink sees it
  uint64_t number;
};

// Whoever takes the frames. An exception passes through to the caller of Streams::serve().
class FrameSink {
 public:
  // Where the body goes. It is asked again if a connection breaks in the middle of a frame.
  virtual std::byte* place_for(int peer, const FrameHeader& header) = 0;
  virtual void on_frame(int peer, const FrameHeader& header) = 0;
  // A connection with the peer has ended, or an attempt at one.
  virtual void on_break(int /*peer*/) {}

 protected:
  ~FrameSink() = default;
};

}  // namespace perseus
