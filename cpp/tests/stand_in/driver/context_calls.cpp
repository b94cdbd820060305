// The entry points for the driver itself, its devices and their primary contexts.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <list>
#include <vector>

#include "tests/stand_in/driver/calls.h"

namespace stand_in {
namespace {

struct Contexts {
  std::atomic<bool> initialized{false};
  std::mutex mutex;
  std::list<Alive> retains[kDevices];
};

// Plain data, so that it is still there for the destructors that run when a thread exits.
constexpr int kDeepestContextStack = 64;
thread_local int context_stack[kDeepestContextStack];
thread_local int context_depth = 0;

CUcontext context_of(int device) {
  if (device == kNoDevice) return nullptr;
  return reinterpret_cast<CUcontext>(&the<Contexts>().retains[device]);
}

void require_device(int device) {
  require(device >= 0 && device < kDevices, CUDA_ERROR_INVALID_DEVICE, "there is no such device");
}

void require_retained(int device) {
  std::lock_guard lock(the<Contexts>().mutex);
  require(!the<Contexts>().retains[device].empty(), CUDA_ERROR_CONTEXT_IS_DESTROYED,
          "the context's last retain has been released");
}

struct ErrorText {
  CUresult result;
  const char* name;
  const char* meaning;
};

#define ERROR_TEXT(result, meaning) {result, #result, meaning}
constexpr ErrorText kErrorTexts[] = {
    ERROR_TEXT(CUDA_SUCCESS, "no error"),
    ERROR_TEXT(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    ERROR_TEXT(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    ERROR_TEXT(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    ERROR_TEXT(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    ERROR_TEXT(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    ERROR_TEXT(CUDA_ERROR_INVALID_PTX, "a PTX JIT compilation failed"),
    ERROR_TEXT(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    ERROR_TEXT(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    ERROR_TEXT(CUDA_ERROR_NOT_READY, "device not ready"),
    ERROR_TEXT(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR_TEXT(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR_TEXT(CUDA_ERROR_NOT_PERMITTED, "operation not permitted"),
};
#undef ERROR_TEXT

CUresult describe_error(CUresult result, const char* ErrorText::* part, const char** out) {
  *out = nullptr;
  for (const ErrorText& known : kErrorTexts) {
    if (known.result == result) *out = known.*part;
  }
  return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

int current_device() { return context_depth == 0 ? kNoDevice : context_stack[context_depth - 1]; }

int require_context() {
  require(context_depth > 0, CUDA_ERROR_INVALID_CONTEXT, "no context is current on this thread");
  require_retained(current_device());
  return current_device();
}

void require_context_of(int device) {
  if (require_context() == device) return;
  throw Refusal{CUDA_ERROR_INVALID_CONTEXT,
                text("it needs the context of device ", device, ", but that of device ",
                     current_device(), " is current")};
}

void require_initialized() {
  require(the<Contexts>().initialized, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
}

uintptr_t fresh_handle() {
  static std::atomic<uintptr_t> next{0x1000};
  return next.fetch_add(16, std::memory_order_relaxed);
}

extern "C" {

CUresult cuInit(unsigned flags) {
  const auto body = [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    the<Contexts>().initialized = true;
    return CUDA_SUCCESS;
  };
  return driver_call(__func__, body, /*needs_init=*/false);
}

CUresult cuDriverGetVersion(int* version) {
  const auto body = [&] {
    *version = option(current_device(), Option::kDriverVersion);
    return CUDA_SUCCESS;
  };
  return driver_call(__func__, body, /*needs_init=*/false);
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  return describe_error(result, &ErrorText::name, name);
}

CUresult cuGetErrorString(CUresult result, const char** meaning) {
  return describe_error(result, &ErrorText::meaning, meaning);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return driver_call(__func__, [&] {
    require_device(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return driver_call(__func__, [&] {
    require_device(device);
    const int64_t value = option(device, Option::kUuid);
    std::memcpy(uuid->bytes, "stand-in", 8);
    std::memcpy(uuid->bytes + 8, &value, 8);
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  return driver_call(__func__, [&] {
    require_device(device);
    std::snprintf(text, length, "0000:%02x:00.0",
                  static_cast<int>(option(device, Option::kPciBus)));
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return driver_call(__func__, [&] {
    require_device(device);
    std::lock_guard lock(the<Contexts>().mutex);
    the<Contexts>().retains[device].emplace_back(device, Counter::kContexts);
    *context = context_of(device);
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return driver_call(__func__, [&] {
    require_device(device);
    std::lock_guard lock(the<Contexts>().mutex);
    auto& retains = the<Contexts>().retains[device];
    require(!retains.empty(), CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    retains.pop_back();
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return driver_call(__func__, [&] {
    int device = 0;
    while (device < kDevices && context_of(device) != context) ++device;
    require(device < kDevices, CUDA_ERROR_INVALID_CONTEXT, "there is no such context");
    require_retained(device);
    require(context_depth < kDeepestContextStack, CUDA_ERROR_INVALID_VALUE,
            "contexts are pushed again and again, and not popped");
    context_stack[context_depth++] = device;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return driver_call(__func__, [&] {
    require(context_depth > 0, CUDA_ERROR_INVALID_CONTEXT, "no context is current on this thread");
    if (context) *context = context_of(current_device());
    --context_depth;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_call(__func__, [&] {
    *context = context_of(current_device());
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return driver_call(__func__, [&] {
    require_context();
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return CUDA_SUCCESS;
  });
}

// Drivers also export the name that older headers leave without a version.
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return cuDeviceGetUuid_v2(uuid, device); }

}  // extern "C"
}  // namespace stand_in
