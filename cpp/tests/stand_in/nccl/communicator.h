// One rank's end of a communicator.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "tests/stand_in/driver/ledger.h"
#include "tests/stand_in/driver/streams.h"
#include "tests/stand_in/nccl/charges.h"
#include "tests/stand_in/nccl/failure.h"
#include "tests/stand_in/nccl/segment.h"
#include "tests/stand_in/nccl/transfer.h"

namespace stand_in {

// What a nonblocking call has left to do. Polls of ncclCommGetAsyncError drive it.
struct Unfinished {
  std::function<bool()> try_to_finish;  // called with the registry locked; empty once finished
  int idle_polls = 2;
};

struct Communicator {
  Communicator(uint64_t id, int size, int rank, int device)
      : id(id),
        size(size),
        rank(rank),
        device(device),
        segment(id, size, rank),
        sends_to(size),
        receives_from(size) {}

  Seat& own_seat() const { return segment.seat(rank); }
  // Sets the asynchronous error, unless there is one.
  void fail(const Failure& failure);
  // Makes its collectives and its blocked calls end.
  void flag_abort();
  void wait_for_abort();

  const uint64_t id;
  const int size, rank, device;
  const Segment segment;
  const long born = resets();
  std::atomic<int> launching_threads{0};
  bool nonblocking = false;
  bool orders_launches = false;
  bool uses_sockets = false;
  std::atomic<bool> aborted{false};
  std::atomic<ncclResult_t> error{ncclSuccess};

  // Guarded by the registry's mutex.
  std::optional<Alive> alive;
  std::optional<Charges> charges;  // once the ranks have met
  uint64_t last_launcher = 0;      // a thread's number
  std::vector<long> members;       // their UUIDs, sorted
  std::shared_ptr<Unfinished> unfinished;
  struct Launched {
    uint64_t number;  // for transfers, that of the last collective before them
    Announcement announcement;
    std::vector<Transfer> transfers;
    Point point;
  };
  std::deque<Launched> running;  // the collectives that have not ended
  uint64_t launched = 0;         // without the transfers, in which not all ranks take part
  std::vector<uint64_t> sends_to, receives_from;  // how many were launched, by peer
  bool serves_demand = false;
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

struct Registry {
  std::mutex mutex;
  std::map<ncclComm_t, CommunicatorPtr> communicators;
  Point last_ordered_launch[kDevices];
};

inline std::unique_lock<std::mutex> lock_registry() {
  return std::unique_lock(the<Registry>().mutex);
}

// Throws a Failure for a handle that is stale.
CommunicatorPtr find_communicator(ncclComm_t handle);

// Ends the communicators' collectives, then waits for their devices.
void abort_all(const std::vector<ncclComm_t>& handles);

}  // namespace stand_in
