#pragma once

#include <cstddef>

#include "gpu/library.h"

// The part of cuda.h that Perseus uses. cpp/tests/gpu/declarations_test.cpp compares the two.
struct CUctx_st;
struct CUstream_st;
struct CUevent_st;
struct CUmod_st;
struct CUfunc_st;
struct CUuuid_st;

namespace perseus::cuda {

using Address = unsigned long long;
using Context = CUctx_st*;
using Stream = CUstream_st*;
using Event = CUevent_st*;
using Module = CUmod_st*;
using Function = CUfunc_st*;

constexpr int kSuccess = 0;
constexpr int kOutOfMemory = 2;
constexpr int kNotReady = 600;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kStreamPerThread = 2;  // a handle
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kHostAllocDeviceMap = 2;
constexpr int kNotCapturing = 0;
constexpr int kCaptureModeRelaxed = 2;
constexpr size_t kUuidBytes = 16;

constexpr int kOldestDriver = 11080;  // the first that reads PTX 7.8

// X(member, symbol, parameters...)
#define PERSEUS_DRIVER_CALLS(X)                                                                   \
  X(get_version, cuDriverGetVersion, int*)                                                        \
  X(get_error_string, cuGetErrorString, int, const char**)                                        \
  X(init, cuInit, unsigned)                                                                       \
  X(get_device, cuDeviceGet, int*, int)                                                           \
  X(get_uuid, cuDeviceGetUuid_v2, CUuuid_st*, int)                                                \
  X(get_bus_id, cuDeviceGetPCIBusId, char*, int, int)                                             \
  X(retain_context, cuDevicePrimaryCtxRetain, Context*, int)                                      \
  X(release_context, cuDevicePrimaryCtxRelease_v2, int)                                           \
  X(push_context, cuCtxPushCurrent_v2, Context)                                                   \
  X(pop_context, cuCtxPopCurrent_v2, Context*)                                                    \
  X(get_priorities, cuCtxGetStreamPriorityRange, int*, int*)                                      \
  X(create_stream, cuStreamCreateWithPriority, Stream*, unsigned, int)                            \
  X(destroy_stream, cuStreamDestroy_v2, Stream)                                                   \
  X(wait_for_event, cuStreamWaitEvent, Stream, Event, unsigned)                                   \
  X(is_capturing, cuStreamIsCapturing, Stream, int*)                                              \
  X(swap_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                                   \
  X(query_stream, cuStreamQuery, Stream)                                                          \
  X(create_event, cuEventCreate, Event*, unsigned)                                                \
  X(destroy_event, cuEventDestroy_v2, Event)                                                      \
  X(record_event, cuEventRecord, Event, Stream)                                                   \
  X(query_event, cuEventQuery, Event)                                                             \
  X(get_memory, cuMemGetInfo_v2, size_t*, size_t*)                                                \
  X(allocate, cuMemAlloc_v2, Address*, size_t)                                                    \
  X(free, cuMemFree_v2, Address)                                                                  \
  X(allocate_pinned, cuMemHostAlloc, void**, size_t, unsigned)                                    \
  X(free_pinned, cuMemFreeHost, void*)                                                            \
  X(upload, cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Stream)                           \
  X(download, cuMemcpyDtoHAsync_v2, void*, Address, size_t, Stream)                               \
  X(copy, cuMemcpyDtoDAsync_v2, Address, Address, size_t, Stream)                                 \
  X(fill, cuMemsetD8Async, Address, unsigned char, size_t, Stream)                                \
  X(load_module, cuModuleLoadData, Module*, const void*)                                          \
  X(unload_module, cuModuleUnload, Module)                                                        \
  X(get_function, cuModuleGetFunction, Function*, Module, const char*)                            \
  X(launch, cuLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Stream, void**, void**)

[[noreturn]] void throw_error(const char* symbol, int result);

template <typename... Parameters>
struct Call {
  const char* symbol;
  int (*unchecked)(Parameters...) = nullptr;

  void operator()(Parameters... arguments) const {
    if (const int result = unchecked(arguments...)) throw_error(symbol, result);
  }
};

struct Driver {
  // Throws if the driver is missing or too old. It does not initialise CUDA.
  Driver();

  int version = 0;

#define PERSEUS_DECLARE(member, symbol, ...) Call<__VA_ARGS__> member{#symbol};
  PERSEUS_DRIVER_CALLS(PERSEUS_DECLARE)
#undef PERSEUS_DECLARE
};

inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

}  // namespace perseus::cuda
