// Perseus's declarations of the driver and NCCL against NVIDIA's. Most of it is checked by
// compiling.

#include <cuda.h>
#include <gtest/gtest.h>

#include <string_view>
#include <type_traits>

#include "gpu/nccl.h"
#include "tests/stand_in/nccl/official.h"

namespace perseus {
namespace {

// What Perseus declares in place of one of NVIDIA's types.
template <typename T, typename = void>
struct Ours {
  using Type = T;
};
template <typename T>
struct Ours<T, std::enable_if_t<std::is_enum_v<T>>> {
  using Type = std::enable_if_t<sizeof(T) == sizeof(int), int>;
};
template <typename T>
struct Ours<T*> {
  using Type = typename Ours<T>::Type*;
};
template <>
struct Ours<ncclUniqueId> {
  using Type = nccl::UniqueId;
};
template <>
struct Ours<ncclConfig_t> {
  using Type = nccl::Config;
};
template <typename Result, typename... Parameters>
struct Ours<Result(Parameters...)> {
  using Type = typename Ours<Result>::Type(typename Ours<Parameters>::Type...);
};

template <typename Official, typename Declared>
constexpr bool kMatches = std::is_same_v<typename Ours<Official>::Type, Declared>;

#define EXPANDED(name) #name

// cuda.h turns the name of a call that has a newer version into that version's.
#define CHECK_DRIVER_CALL(member, symbol, ...)                                                     \
  static_assert(kMatches<decltype(&::symbol), decltype(cuda::Driver::member.unchecked)>, #symbol); \
  static_assert(std::string_view(#symbol) == EXPANDED(symbol), #symbol " has a newer version");
PERSEUS_DRIVER_CALLS(CHECK_DRIVER_CALL)

#define CHECK_NCCL_CALL(member, symbol, ...) \
  static_assert(kMatches<decltype(&::symbol), decltype(nccl::Api::member)>, #symbol);
PERSEUS_NCCL_CALLS(CHECK_NCCL_CALL)

static_assert(cuda::kSuccess == CUDA_SUCCESS && cuda::kNotReady == CUDA_ERROR_NOT_READY);
static_assert(cuda::kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(cuda::kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(cuda::kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(cuda::kHostAllocDeviceMap == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(cuda::kNotCapturing == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(cuda::kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(cuda::kUuidBytes == sizeof(CUuuid));

static_assert(nccl::kSuccess == ncclSuccess && nccl::kInProgress == ncclInProgress);
static_assert(nccl::kOldestVersion == NCCL_VERSION(2, 18, 0));
static_assert(sizeof(nccl::UniqueId) == sizeof(ncclUniqueId));
static_assert(alignof(nccl::UniqueId) == alignof(ncclUniqueId));

static_assert(nccl::type_of(DType::Float16) == ncclFloat16);
static_assert(nccl::type_of(DType::BFloat16) == ncclBfloat16);
static_assert(nccl::type_of(DType::Float32) == ncclFloat32);
static_assert(nccl::type_of(DType::Float64) == ncclFloat64);
static_assert(nccl::type_of(DType::Int8) == ncclInt8 && nccl::type_of(DType::UInt8) == ncclUint8);
static_assert(nccl::type_of(DType::Int32) == ncclInt32 &&
              nccl::type_of(DType::UInt32) == ncclUint32);
static_assert(nccl::type_of(DType::Int64) == ncclInt64 &&
              nccl::type_of(DType::UInt64) == ncclUint64);
static_assert(nccl::op_of(ReduceOp::Sum) == ncclSum && nccl::op_of(ReduceOp::Product) == ncclProd);
static_assert(nccl::kAverage == ncclAvg);
static_assert(nccl::op_of(ReduceOp::Min) == ncclMin && nccl::op_of(ReduceOp::Max) == ncclMax);

constexpr ncclConfig_t kOfficialConfig = NCCL_CONFIG_INITIALIZER;

#define CHECK_FIELD(ours, official)                                                \
  static_assert(offsetof(nccl::Config, ours) == offsetof(ncclConfig_t, official)); \
  static_assert(nccl::Config().ours == kOfficialConfig.official)
CHECK_FIELD(magic, magic);
CHECK_FIELD(blocking, blocking);
CHECK_FIELD(cluster_size, cgaClusterSize);
CHECK_FIELD(min_blocks, minCTAs);
CHECK_FIELD(max_blocks, maxCTAs);
CHECK_FIELD(net_name, netName);
CHECK_FIELD(split_share, splitShare);
CHECK_FIELD(traffic_class, trafficClass);
static_assert(offsetof(nccl::Config, version) == offsetof(ncclConfig_t, version));

TEST(Declarations, TheHandleOfThePerThreadStream) {
  EXPECT_EQ(reinterpret_cast<uintptr_t>(CU_STREAM_PER_THREAD), cuda::kStreamPerThread);
}

}  // namespace
}  // namespace perseus
