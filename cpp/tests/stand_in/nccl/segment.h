// The shared memory in which the ranks of a communicator meet, be they threads or processes.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

#include "tests/stand_in/driver/timeline.h"
#include "tests/stand_in/nccl/official.h"

namespace stand_in {

// Wakes sleepers in any process.
class Gong {
 public:
  uint32_t strikes() const { return strikes_; }
  void strike();
  // Returns false if there was no strike after the `seen`th within some milliseconds.
  bool wait(uint32_t seen);

 private:
  std::atomic<uint32_t> strikes_, sleepers_;
};

enum class Kind { kAllReduce, kReduce, kBroadcast, kReduceScatter, kAllGather, kSend, kRecv };

// What all ranks must say alike about a collective.
struct Signature {
  Kind kind;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int root;
};

struct Announcement {
  Signature signature;
  // How many collectives the rank had launched on each other communicator of its device. For a
  // send or a receive, those with the same peer count too.
  struct Sibling {
    uint64_t id, launched;
  } siblings[128];
  size_t sibling_count;
};

constexpr size_t kChunkBytes = 128 << 10;

// What one rank writes and the others read. All of it starts as zeros.
struct Seat {
  std::atomic<bool> taken, joined, left;
  long uuid, host;
  int max_ctas;
  std::atomic<uint64_t> announced;  // the number of the collective in `announcement`
  Announcement announcement;
  std::atomic<uint64_t> steps;
  std::atomic<Time> starts_at;  // of a timed collective
  // Steps alternate between the two, as a rank can be one step ahead of a reader.
  alignas(64) char chunks[2][kChunkBytes];
};

// Carries the sends of one rank to another, a chunk at a time. All of it starts as zeros.
struct Channel {
  struct End {
    // The numbers of the last transfers that got so far. `announcement` is of the announced one.
    std::atomic<uint64_t> announced, demanded, ended;
    Announcement announcement;
    std::atomic<uint64_t> steps;
  } sender, receiver;
  alignas(64) char chunk[kChunkBytes];
};

struct alignas(64) Commons {
  std::atomic<int> size, mapped;
  Gong progress;
  std::atomic<uint64_t> demanded;  // the last collective that any rank has started
  Gong demand;
  std::atomic<Time> ends_at;  // of a timed collective
};

class Segment {
 public:
  // Throws a Failure if the seat cannot be had.
  Segment(uint64_t id, int size, int rank);
  Segment(const Segment&) = delete;
  ~Segment();

  Commons& commons() const { return *static_cast<Commons*>(mapping_); }
  Seat& seat(int rank) const { return reinterpret_cast<Seat*>(&commons() + 1)[rank]; }
  Channel& channel(int from, int to) const {
    return reinterpret_cast<Channel*>(&seat(0) + size_)[from * size_ + to];
  }

  // Whether the process of a rank that had joined ended without aborting.
  bool has_died(int rank) const;
  // For a rank that gives up before all have come. The last to come does it otherwise.
  void unlink() const;

 private:
  void close();

  const std::string name_;
  const int size_;
  const size_t bytes_;
  int file_ = -1;
  void* mapping_ = nullptr;
};

// Takes the pages now, since touching one that /dev/shm has no room for would end the process.
// It never shrinks the file. Returns 0 or an errno.
int allocate_file(int file, size_t bytes);

// Removes the files of ranks that were killed long ago, while they waited for their peers.
void remove_abandoned_segments();

}  // namespace stand_in
