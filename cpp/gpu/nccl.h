#pragma once

#include <climits>
#include <optional>
#include <type_traits>
#include <vector>

#include "gpu/driver.h"
#include "kernels/dtype.h"

// The part of nccl.h that Perseus uses. cpp/tests/gpu/declarations_test.cpp compares the two.
struct ncclComm;

namespace perseus::nccl {

using Comm = ncclComm*;

constexpr int kSuccess = 0;
constexpr int kInProgress = 7;

constexpr int kOldestVersion = 21800;
constexpr int kFirstToAbortInGroups = 22200;
constexpr int kFirstToOrderLaunches = 22600;
constexpr int kFirstDriverToOrderLaunches = 12030;

struct UniqueId {
  char bytes[128];
};

// The oldest version's layout. Newer ones read `size` and `version`, and fill in the rest.
struct Config {
  static constexpr int kUnset = INT_MIN;

  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = kUnset;
  int cluster_size = kUnset;
  int min_blocks = kUnset;
  int max_blocks = kUnset;
  const char* net_name = nullptr;
  int split_share = kUnset;
  int traffic_class = kUnset;  // padding in 2.18, but 2.26 reads it whatever `version` says
};
static_assert(std::has_unique_object_representations_v<Config>);

constexpr int kNoType = -1;

constexpr int type_of(DType type) {
  constexpr int kTypes[] = {6, 9, 7, 8, kNoType, 0, 1, kNoType, kNoType, 2, 3, 4, 5, kNoType};
  return kTypes[static_cast<size_t>(type)];
}

constexpr int kAverage = 4;

constexpr int op_of(ReduceOp op) {
  constexpr int kOps[] = {0, 3, 2, 1};
  return kOps[static_cast<size_t>(op)];
}

// X(member, symbol, result, parameters...)
#define PERSEUS_NCCL_CALLS(X)                                                                \
  X(get_version, ncclGetVersion, int, int*)                                                  \
  X(get_error_string, ncclGetErrorString, const char*, int)                                  \
  X(get_last_error, ncclGetLastError, const char*, Comm)                                     \
  X(get_unique_id, ncclGetUniqueId, int, UniqueId*)                                          \
  X(init, ncclCommInitRankConfig, int, Comm*, int, UniqueId, int, Config*)                   \
  X(abort, ncclCommAbort, int, Comm)                                                         \
  X(get_async_error, ncclCommGetAsyncError, int, Comm, int*)                                 \
  X(start_group, ncclGroupStart, int, void)                                                  \
  X(end_group, ncclGroupEnd, int, void)                                                      \
  X(allreduce, ncclAllReduce, int, const void*, void*, size_t, int, int, Comm, cuda::Stream) \
  X(reduce, ncclReduce, int, const void*, void*, size_t, int, int, int, Comm, cuda::Stream)  \
  X(reduce_scatter, ncclReduceScatter, int, const void*, void*, size_t, int, int, Comm,      \
    cuda::Stream)                                                                            \
  X(broadcast, ncclBroadcast, int, const void*, void*, size_t, int, int, Comm, cuda::Stream) \
  X(allgather, ncclAllGather, int, const void*, void*, size_t, int, Comm, cuda::Stream)      \
  X(send, ncclSend, int, const void*, size_t, int, int, Comm, cuda::Stream)                  \
  X(receive, ncclRecv, int, void*, size_t, int, int, Comm, cuda::Stream)

struct Api {
  // Throws if it is too old.
  explicit Api(const Library& library);

  // What went wrong, in NCCL's own words.
  [[noreturn]] void throw_error(const std::string& during, int result) const;

  int version = 0;

#define PERSEUS_DECLARE(member, symbol, result, ...) result (*member)(__VA_ARGS__) = nullptr;
  PERSEUS_NCCL_CALLS(PERSEUS_DECLARE)
#undef PERSEUS_DECLARE
};

struct Search {
  std::string chosen;              // the user's, which must load and is the only one tried
  std::vector<std::string> paths;  // tried if the process has none loaded, before the system's
};

// Nothing if there is no NCCL. Throws if it is too old, or if the chosen one does not load.
std::optional<Api> find(const Search& search);

// "NCCL 2.18.1"
std::string in_words(int version);

}  // namespace perseus::nccl
