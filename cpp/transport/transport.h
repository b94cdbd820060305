#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "support/bell.h"

namespace perseus {

// A range of the transport's buffer, to or from a rank of the job. It is never empty.
struct Transfer {
  // Longer ranges are cut, so that a slow link still shows progress.
  static constexpr size_t kMostBytes = 256 << 10;

  int peer;
  bool is_send;
  size_t offset;
  size_t bytes;
};

struct Progress {
  uint64_t done;           // transfers, counted from the first up to one that is not
  std::string error = {};  // why that one never will be
};

// What a transport can tell of a link beside the transfers that end.
struct LinkState {
  uint64_t traffic = 0;      // changes when bytes have moved
  std::string trouble = {};  // why they may not
};

// Moves one lane's bytes between hosts. The arithmetic stays in the core, so every transport
// gives the same bits for every type. A transport touches only its own buffer: a transfer that a
// failure leaves behind can never write into a tensor. One thread at a time calls it.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::byte* buffer() = 0;

  // Between two ranks, sends and receives pair up in the order in which they were started. They go
  // on while nobody waits. A send may end before its receive has started, or only after.
  virtual void start(const std::vector<Transfer>& transfers) = 0;
  // Returns when the first `count` of all transfers so far are done, or one has failed, or at the
  // end of `limit`. With none, it does what can be done at once.
  virtual Progress wait(uint64_t count, Duration limit) = 0;

  virtual LinkState state_of(int /*peer*/) { return {}; }
};

// A rank's links to the other hosts.
class Network {
 public:
  virtual ~Network() = default;

  // Transports of one tag reach each other, so two ranks have one pair of a tag at a time. The tag
  // is below kTags. A transport must not outlive its network.
  static constexpr int kTags = 1 << 16;
  virtual std::unique_ptr<Transport> open(int tag, size_t capacity) = 0;

  // From any thread: a peer still waits for a transfer that this rank has started. It never blocks.
  virtual void nudge() {}
  // From any thread, when the job has failed: what is under way will not be waited for.
  virtual void abort() {}
  // Once no transport is called any more. It lets go of threads and sockets.
  virtual void close() {}
};

}  // namespace perseus
