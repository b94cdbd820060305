// A collective, from its call on the host to its run in a stream.
#pragma once

#include "tests/stand_in/nccl/arithmetic.h"
#include "tests/stand_in/nccl/communicator.h"

namespace stand_in {

enum class Fault { kNone, kFail, kHang };

// One with `transfers` stands for a group's sends and receives, and has no buffers of its own.
struct Collective {
  Signature signature;
  uint64_t send, receive;
  CommunicatorPtr communicator;
  StreamPtr stream;
  Fault fault = Fault::kNone;
  bool blocks_host = false;
  std::vector<Transfer> transfers = {};

  size_t block_bytes() const { return signature.count * size_of(signature.type); }
  size_t send_bytes() const {
    return block_bytes() * (signature.kind == Kind::kReduceScatter ? communicator->size : 1);
  }
  size_t receive_bytes() const {
    return block_bytes() * (signature.kind == Kind::kAllGather ? communicator->size : 1);
  }
  bool sends() const {
    return signature.kind != Kind::kBroadcast || communicator->rank == signature.root;
  }
  bool receives() const {
    return signature.kind != Kind::kReduce || communicator->rank == signature.root;
  }
  bool is_in_place() const {
    const size_t own_block = communicator->rank * block_bytes();
    return send + (signature.kind == Kind::kReduceScatter ? own_block : 0) ==
           receive + (signature.kind == Kind::kAllGather ? own_block : 0);
  }
};

const char* name_of(Kind kind);
std::string describe(const Signature& signature);

// Throws a Failure unless the two ranks have launched in one order on the communicators they share.
void require_same_order(const Announcement& ours, const Announcement& theirs, int rank, int peer);

// Launches the collectives of one group, with one launch for each device.
ncclResult_t launch_group(std::vector<Collective> group);

// Runs the communicator's oldest collective, which this rank has announced. As in NCCL, one that
// fails does not return before the communicator is aborted. With a `start` it moves no data, and
// advances that to the time at which it ends.
void run_collective(const Collective& collective, const Communicator::Launched& launched,
                    Time* start);

}  // namespace stand_in
