// The entry points that can be part of a group.
#include <utility>

#include "tests/stand_in/driver/calls.h"
#include "tests/stand_in/nccl/collective.h"

namespace stand_in {
namespace {

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<Collective> collectives;
  std::vector<ncclComm_t> aborts;
};

// A plain pointer, so that it is still there for the destructors that run when a thread exits.
thread_local Group* open_group = nullptr;

void check_usable(Communicator& communicator) {
  if (communicator.aborted) throw Failure{ncclInternalError, "it was aborted"};
  if (communicator.error != ncclSuccess) {
    throw Failure{communicator.error, "the communicator has failed"};
  }
  if (option(communicator.device, Option::kStickyError)) {
    throw Failure{ncclUnhandledCudaError, "an illegal memory access was encountered"};
  }
  const auto lock = lock_registry();
  require_argument(!communicator.unfinished && !communicator.members.empty(),
                   "the communicator is used while its previous call is in progress");
}

void check_buffers(const Collective& collective) {
  const uint64_t send = collective.send, receive = collective.receive;
  if (collective.signature.count == 0) return;
  require_argument(send || !collective.sends(), "the send buffer is null");
  require_argument(receive || !collective.receives(), "the receive buffer is null");
  if (!collective.sends() || !collective.receives()) return;

  require_argument(collective.is_in_place() || send + collective.send_bytes() <= receive ||
                       receive + collective.receive_bytes() <= send,
                   "the buffers overlap, but not in the way that means in place");
}

Collective make_collective(const Signature& signature, const void* send, void* receive,
                           ncclComm_t handle, cudaStream_t stream) {
  Collective collective{signature, reinterpret_cast<uint64_t>(send),
                        reinterpret_cast<uint64_t>(receive), find_communicator(handle), nullptr};
  const int device = collective.communicator->device;
  check_usable(*collective.communicator);
  require_argument(size_of(signature.type) > 0, "the type is unknown");
  require_argument(signature.op >= ncclSum && signature.op <= ncclAvg, "the operation is unknown");
  require_argument(signature.op != ncclAvg || can_average(signature.type),
                   "averages of integers are not modelled");
  require_argument(signature.root >= 0 && signature.root < collective.communicator->size,
                   "the root is out of range");
  check_buffers(collective);
  try {
    collective.stream = find_stream(stream, device);
  } catch (const Refusal& refusal) {
    throw misuse(ncclUnhandledCudaError, refusal.why);
  }
  require_argument(device_of(collective.stream) == device, "the stream is another device's");
  return collective;
}

// Launches the collective, or leaves that to the end of the open group.
ncclResult_t submit(Collective collective) {
  const int device = collective.communicator->device;
  count(device, Counter::kCollectives);
  if (collective.communicator->uses_sockets) count(device, Counter::kSocketCollectives);
  if (count_down(device, Option::kHangCollective)) collective.fault = Fault::kHang;
  if (count_down(device, Option::kFailCollective)) collective.fault = Fault::kFail;
  collective.blocks_host = count_down(device, Option::kBlockEnqueue);
  if (!open_group) return launch_group({collective});
  open_group->collectives.push_back(std::move(collective));
  return ncclSuccess;
}

// A call that fails makes its group fail.
template <typename Body>
ncclResult_t grouped_call(Kind kind, Body body) {
  const ncclResult_t result = nccl_call(name_of(kind), body);
  if (open_group && result != ncclSuccess) open_group->error = result;
  return result;
}

ncclResult_t call_collective(const Signature& signature, const void* send, void* receive,
                             ncclComm_t handle, cudaStream_t stream) {
  return grouped_call(signature.kind, [&] {
    Collective collective = make_collective(signature, send, receive, handle, stream);
    const int device = collective.communicator->device;
    count(device, Counter::kCollectiveBytes, collective.send_bytes());
    if (signature.op == ncclAvg) count(device, Counter::kAvgCollectives);
    if (signature.kind == Kind::kReduceScatter) count(device, Counter::kReduceScatters);
    if (collective.is_in_place()) count(device, Counter::kInPlaceCollectives);
    return submit(std::move(collective));
  });
}

Collective* transfers_in_open_group(const CommunicatorPtr& communicator) {
  if (!open_group) return nullptr;
  for (Collective& each : open_group->collectives) {
    if (each.communicator == communicator && !each.transfers.empty()) return &each;
  }
  return nullptr;
}

ncclResult_t call_transfer(const Signature& signature, const void* buffer, int peer,
                           ncclComm_t handle, cudaStream_t stream) {
  return grouped_call(signature.kind, [&] {
    Collective own = make_collective({signature.kind, 0, signature.type, ncclSum, 0}, nullptr,
                                     nullptr, handle, stream);
    require_argument(peer >= 0 && peer < own.communicator->size, "the peer is out of range");
    require_argument(buffer || signature.count == 0, "the buffer is null");
    const Transfer transfer{signature, peer, reinterpret_cast<uint64_t>(buffer)};
    if (transfer.sends()) {
      count(own.communicator->device, Counter::kCollectiveBytes, transfer.bytes());
    }
    if (Collective* earlier = transfers_in_open_group(own.communicator)) {
      require_argument(earlier->stream == own.stream, "transfers in two streams are not modelled");
      earlier->transfers.push_back(transfer);
      return ncclSuccess;
    }
    own.transfers = {transfer};
    return submit(std::move(own));
  });
}

}  // namespace

const char* name_of(Kind kind) {
  constexpr const char* kNames[] = {"ncclAllReduce",     "ncclReduce",    "ncclBroadcast",
                                    "ncclReduceScatter", "ncclAllGather", "ncclSend",
                                    "ncclRecv"};
  return kNames[static_cast<int>(kind)];
}

extern "C" {

ncclResult_t ncclGroupStart() {
  if (!open_group) open_group = new Group;
  ++open_group->depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return nccl_call(__func__, [&] {
    if (!open_group) throw misuse(ncclInvalidUsage, "no group is open");
    if (--open_group->depth > 0) return ncclSuccess;
    const std::unique_ptr<Group> group(std::exchange(open_group, nullptr));
    if (!group->aborts.empty()) abort_all(group->aborts);
    return group->error != ncclSuccess ? group->error : launch_group(std::move(group->collectives));
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    if (!handle) return ncclSuccess;
    find_communicator(handle);
    if (open_group) {
      open_group->aborts.push_back(handle);
    } else {
      abort_all({handle});
    }
    return ncclSuccess;
  });
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return call_collective({Kind::kAllReduce, count, type, op, 0}, send, receive, handle, stream);
}

ncclResult_t ncclReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t handle, cudaStream_t stream) {
  return call_collective({Kind::kReduce, count, type, op, root}, send, receive, handle, stream);
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t handle, cudaStream_t stream) {
  return call_collective({Kind::kBroadcast, count, type, ncclSum, root}, send, receive, handle,
                         stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return call_collective({Kind::kReduceScatter, count, type, op, 0}, send, receive, handle, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return call_collective({Kind::kAllGather, count, type, ncclSum, 0}, send, receive, handle,
                         stream);
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return call_transfer({Kind::kSend, count, type, ncclSum, 0}, send, peer, handle, stream);
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return call_transfer({Kind::kRecv, count, type, ncclSum, 0}, receive, peer, handle, stream);
}

}  // extern "C"
}  // namespace stand_in
