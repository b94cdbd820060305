#include "tests/stand_in/nccl/failure.h"

#include <mutex>

#include "tests/stand_in/driver/ledger.h"

namespace stand_in {
namespace {

// NCCL keeps one for the whole process, whichever communicator is asked about.
struct LastError {
  std::mutex mutex;
  std::string message;
  long resets = 0;
};

}  // namespace

ncclResult_t report(const char* who, const Failure& failure) {
  auto& last = the<LastError>();
  std::lock_guard lock(last.mutex);
  last.message = text(who, ": ", failure.why);
  last.resets = resets();
  if (failure.is_violation) violation(last.message);
  return failure.result;
}

extern "C" const char* ncclGetLastError(ncclComm_t) {
  thread_local std::string copy;
  auto& last = the<LastError>();
  std::lock_guard lock(last.mutex);
  copy = last.resets == resets() ? last.message : "";
  return copy.c_str();
}

extern "C" const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess:
      return "no error";
    case ncclUnhandledCudaError:
      return "unhandled cuda error";
    case ncclSystemError:
      return "unhandled system error";
    case ncclInternalError:
      return "internal error";
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    case ncclRemoteError:
      return "remote process exited or there was a network error";
    case ncclInProgress:
      return "NCCL operation in progress";
    default:
      return "unknown result code";
  }
}

}  // namespace stand_in
