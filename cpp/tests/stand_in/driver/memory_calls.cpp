// The entry points for allocating and copying, and the tests' direct access to memory.
#include <cstring>

#include "tests/stand_in/driver/calls.h"
#include "tests/stand_in/driver/memory.h"
#include "tests/stand_in/stand_in.h"

namespace stand_in {
namespace {

uint64_t number_of(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

// Either side is null if accessing it was illegal.
void transfer(void* to, const void* from, size_t bytes) {
  if (to && from) std::memcpy(to, from, bytes);
  if (to && !from) std::memset(to, kPoison, bytes);
}

void read_into(void* host, uint64_t from, size_t bytes, int device, const char* who) {
  Accessor accessor(device, who);
  transfer(host, accessor.find(from, bytes, "reads"), bytes);
}

void write_from(uint64_t to, const void* host, size_t bytes, int device, const char* who) {
  Accessor accessor(device, who);
  transfer(accessor.find(to, bytes, "writes"), host, bytes);
}

CUresult launch_copy(const StreamPtr& stream, uint64_t to, uint64_t from, size_t bytes,
                     const char* who, Timing timing) {
  require(to + bytes <= from || from + bytes <= to, CUDA_ERROR_INVALID_VALUE,
          "the source and the destination overlap");
  return launch(stream, std::move(timing), [=, device = device_of(stream)] {
    Accessor accessor(device, who);
    const char* source = accessor.find(from, bytes, "reads");
    transfer(accessor.find(to, bytes, "writes"), source, bytes);
  });
}

CUresult free_when_idle(uint64_t address, Space space) {
  if (address == 0) return CUDA_SUCCESS;
  require_context();
  const int device = owner_of(address, space);
  if (device != kNoDevice) synchronize_device(device);
  require(release(address, space), CUDA_ERROR_INVALID_VALUE, "no such allocation starts there");
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return driver_call(__func__, [&] {
    require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
    *address = allocate(require_context(), Space::kDevice, bytes);
    return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return driver_call(__func__, [&] { return free_when_idle(address, Space::kDevice); });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return driver_call(__func__, [&] {
    const int device = require_context();
    if (free) *free = free_bytes(device);
    if (total) *total = option(device, Option::kMemoryLimit);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  return driver_call(__func__, [&] {
    constexpr unsigned kKnown = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    require((flags & ~kKnown) == 0, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    *pointer = reinterpret_cast<void*>(allocate(require_context(), Space::kPinned, bytes));
    return *pointer ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return driver_call(__func__, [&] { return free_when_idle(number_of(pointer), Space::kPinned); });
}

// Pageable memory is staged during the call.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream handle) {
  const char* name = __func__;
  return driver_call(name, [&] {
    const StreamPtr stream = find_stream_in_context(handle);
    require(from || bytes == 0, CUDA_ERROR_INVALID_VALUE, "the source is null");
    const Timing timing = copying_over_pcie(device_of(stream), bytes);
    if (!is_pageable(number_of(from))) {
      return launch_copy(stream, to, number_of(from), bytes, name, timing);
    }
    const char* first = static_cast<const char*>(from);
    return launch(stream, timing,
                  [=, device = device_of(stream), staged = std::vector(first, first + bytes)] {
                    write_from(to, staged.data(), bytes, device, name);
                  });
  });
}

// A copy to pageable memory returns only when it is done.
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream handle) {
  const char* name = __func__;
  return driver_call(name, [&] {
    const StreamPtr stream = find_stream_in_context(handle);
    require(to || bytes == 0, CUDA_ERROR_INVALID_VALUE, "the destination is null");
    const int device = device_of(stream);
    const Timing timing = copying_over_pcie(device, bytes);
    if (!is_pageable(number_of(to))) {
      return launch_copy(stream, number_of(to), from, bytes, name, timing);
    }
    const CUresult result =
        launch(stream, timing, [=] { read_into(to, from, bytes, device, name); });
    if (result == CUDA_SUCCESS) synchronize(device, end_of(stream));
    return result;
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream handle) {
  const char* name = __func__;
  return driver_call(name, [&] {
    const StreamPtr stream = find_stream_in_context(handle);
    return launch_copy(stream, to, from, bytes, name,
                       accessing_memory(device_of(stream), 2 * bytes));
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream handle) {
  const char* name = __func__;
  return driver_call(name, [&] {
    const StreamPtr stream = find_stream_in_context(handle);
    const int device = device_of(stream);
    return launch(stream, accessing_memory(device, bytes), [=] {
      Accessor accessor(device, name);
      if (char* found = accessor.find(to, bytes, "writes")) std::memset(found, value, bytes);
    });
  });
}

void stand_in_read(void* host, CUdeviceptr from, size_t bytes) {
  read_into(host, from, bytes, kNoDevice, __func__);
}

void stand_in_write(CUdeviceptr to, const void* host, size_t bytes) {
  write_from(to, host, bytes, kNoDevice, __func__);
}

void stand_in_release(CUdeviceptr address) {
  if (address == 0 || release(address, Space::kDevice)) return;
  violation("stand_in_release: no such allocation starts there");
}

}  // extern "C"
}  // namespace stand_in
