// What the driver's entry points share: refusals, handles and the current context.
#pragma once

#include <cuda.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "tests/stand_in/driver/ledger.h"
#include "tests/stand_in/driver/streams.h"

namespace stand_in {

// Thrown at an illegal call, which records a violation and returns `result`.
struct Refusal {
  CUresult result;
  std::string why;
};

inline void require(bool condition, CUresult result, const char* otherwise) {
  if (!condition) throw Refusal{result, otherwise};
}

// The device of this thread's context, or kNoDevice.
int current_device();
// The same, for a call that needs a live context.
int require_context();
void require_context_of(int device);
void require_initialized();

// Runs the body of an entry point.
template <typename Body>
CUresult driver_call(const char* name, Body body, bool needs_init = true) {
  count(current_device(), Counter::kDriverCalls);
  try {
    require(!inside_stream(), CUDA_ERROR_NOT_PERMITTED, "a host function must not call CUDA");
    if (needs_init) require_initialized();
    return body();
  } catch (const Refusal& refusal) {
    violation(text(name, ": ", refusal.why));
    return refusal.result;
  }
}

// A number that no handle of any kind has had, so that a stale or mixed-up handle is recognised.
uintptr_t fresh_handle();

template <typename Handle, typename Object>
class Handles {
 public:
  Handle add(std::shared_ptr<Object> object) {
    std::lock_guard lock(mutex_);
    const auto handle = reinterpret_cast<Handle>(fresh_handle());
    objects_[handle] = std::move(object);
    return handle;
  }

  std::shared_ptr<Object> get(Handle handle, const char* kind) {
    std::lock_guard lock(mutex_);
    const auto found = objects_.find(handle);
    if (found != objects_.end()) return found->second;
    throw Refusal{CUDA_ERROR_INVALID_HANDLE, text("the ", kind, " was destroyed or never made")};
  }

  void remove(Handle handle) {
    std::lock_guard lock(mutex_);
    objects_.erase(handle);
  }

 private:
  std::mutex mutex_;
  std::map<Handle, std::shared_ptr<Object>> objects_;
};

// The default stream's handles mean that of `device`, which kNoDevice leaves to the context.
StreamPtr find_stream(CUstream handle, int device = kNoDevice);
// For a call that adds work, which needs the stream's context to be current.
StreamPtr find_stream_in_context(CUstream handle);
// Enqueues a kernel, a copy or a host function, unless the device has failed. A timed device
// follows `timing` instead of running it, if there is one.
CUresult launch(const StreamPtr& stream, Timing timing, std::function<void()> run);

}  // namespace stand_in
