// A communicator's errors and its end.
#include "tests/stand_in/nccl/communicator.h"

#include <thread>

namespace stand_in {
namespace {

// The collectives end at the next reset, or they would block the device in every later test.
[[noreturn]] void hang_in_abort(const std::vector<CommunicatorPtr>& communicators,
                                long resets_before) {
  while (resets() == resets_before) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  for (const auto& communicator : communicators) communicator->flag_abort();
  while (true) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace

void Communicator::fail(const Failure& failure) {
  if (error == ncclSuccess) error = report("NCCL", failure);
}

void Communicator::flag_abort() {
  aborted = true;
  own_seat().left = true;
  segment.commons().progress.strike();
  segment.commons().demand.strike();
}

void Communicator::wait_for_abort() {
  Gong& gong = segment.commons().progress;
  for (uint32_t seen = gong.strikes(); !aborted; seen = gong.strikes()) gong.wait(seen);
}

CommunicatorPtr find_communicator(ncclComm_t handle) {
  const auto lock = lock_registry();
  const auto& communicators = the<Registry>().communicators;
  const auto found = communicators.find(handle);
  require_argument(found != communicators.end(), "the communicator was aborted or never made");
  return found->second;
}

void abort_all(const std::vector<ncclComm_t>& handles) {
  const long resets_before = resets();
  std::vector<CommunicatorPtr> communicators;
  for (ncclComm_t handle : handles) communicators.push_back(find_communicator(handle));
  for (const auto& each : communicators) {
    if (option(each->device, Option::kHangAbort)) hang_in_abort(communicators, resets_before);
  }
  for (const auto& each : communicators) {
    require_argument(!each->aborted, "the communicator is aborted twice");
    each->flag_abort();
  }
  for (const auto& each : communicators) {
    each->segment.unlink();
    synchronize_device(each->device);
  }
  const auto lock = lock_registry();
  for (ncclComm_t handle : handles) the<Registry>().communicators.erase(handle);
  for (const auto& each : communicators) {
    each->alive.reset();
    each->charges.reset();
    each->unfinished.reset();
  }
}

extern "C" ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  return nccl_call(__func__, [&] {
    const CommunicatorPtr communicator = find_communicator(handle);
    const auto lock = lock_registry();
    if (Unfinished* call = communicator->unfinished.get()) {
      try {
        if (call->idle_polls > 0) {
          --call->idle_polls;
        } else if (call->try_to_finish && call->try_to_finish()) {
          call->try_to_finish = nullptr;
        }
      } catch (const Failure& failure) {
        communicator->fail(failure);
        call->try_to_finish = nullptr;
      }
      if (!call->try_to_finish) communicator->unfinished.reset();
    }
    *state = communicator->error;
    if (*state == ncclSuccess && communicator->unfinished) *state = ncclInProgress;
    return ncclSuccess;
  });
}

}  // namespace stand_in
