// The entry points for streams and events.
#include "tests/stand_in/driver/calls.h"
#include "tests/stand_in/stand_in.h"

namespace stand_in {
namespace {

struct CreatedStream {
  CreatedStream(int device, bool blocking, int priority)
      : stream(open_stream(device, blocking)),
        priority(priority),
        alive(device, Counter::kStreams) {}

  const StreamPtr stream;
  const int priority;
  const Alive alive;
};

class Event {
 public:
  explicit Event(int device) : device(device), alive_(device, Counter::kEvents) {}

  void set_record(Point point) {
    std::lock_guard lock(mutex_);
    record_ = std::move(point);
  }
  Point record() {
    std::lock_guard lock(mutex_);
    return record_;
  }

  const int device;

 private:
  const Alive alive_;
  std::mutex mutex_;
  Point record_;
};

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

auto& created_streams() { return the<Handles<CUstream, CreatedStream>>(); }
auto& created_events() { return the<Handles<CUevent, Event>>(); }

CUresult health_of(int device) {
  return option(device, Option::kStickyError) ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult query(int device, const Point& point) {
  if (const CUresult failure = health_of(device)) return failure;
  return poll(point) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult wait_on_host(int device, const Point& point) {
  if (const CUresult failure = health_of(device)) return failure;
  synchronize(device, point);
  return CUDA_SUCCESS;
}

// Whether the host's own code does the stream's work, and so has to wait in its place.
bool is_played_by_host(const StreamPtr& stream) {
  const int device = device_of(stream);
  return option(device, Option::kForeignMemory) && !option(device, Option::kHoldMs) &&
         !is_timed(device) && stream == default_stream(device);
}

bool is_capturing(CUstream handle) {
  const bool is_urgent =
      handle && handle != CU_STREAM_LEGACY && created_streams().get(handle, "stream")->priority < 0;
  return !is_urgent && option(device_of(find_stream(handle)), Option::kCapturing);
}

Work waiting_for(Point point) {
  Work work;
  work.after_end_of.push_back(std::move(point));
  return work;
}

}  // namespace

StreamPtr find_stream(CUstream handle, int device) {
  if (handle && handle != CU_STREAM_LEGACY) return created_streams().get(handle, "stream")->stream;
  return default_stream(device == kNoDevice ? require_context() : device);
}

StreamPtr find_stream_in_context(CUstream handle) {
  StreamPtr stream = find_stream(handle);
  require_context_of(device_of(stream));
  return stream;
}

CUresult launch(const StreamPtr& stream, Timing timing, std::function<void()> run) {
  if (const CUresult failure = health_of(device_of(stream))) return failure;
  Work work;
  if (timing && is_timed(device_of(stream))) {
    work.timing = std::move(timing);
  } else {
    work.run = std::move(run);
  }
  enqueue(stream, std::move(work));
  return CUDA_SUCCESS;
}

extern "C" {

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return driver_call(__func__, [&] {
    require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    const bool blocking = flags == CU_STREAM_DEFAULT;
    *stream = created_streams().add(
        std::make_shared<CreatedStream>(require_context(), blocking, priority));
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return driver_call(__func__, [&] {
    close_stream(created_streams().get(stream, "stream")->stream);
    created_streams().remove(stream);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  return driver_call(__func__, [&] {
    require(flags == CU_EVENT_WAIT_DEFAULT, CUDA_ERROR_INVALID_VALUE, "flags need a capture");
    require(!is_capturing(handle), CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
            "the event was recorded outside the capture");
    const Point record = created_events().get(event, "event")->record();
    const StreamPtr stream = find_stream_in_context(handle);
    const Point wait = enqueue(stream, waiting_for(record));
    if (is_played_by_host(stream)) await_as_default_stream(wait);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return driver_call(__func__, [&] {
    *status =
        is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return driver_call(__func__, [&] {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return driver_call(__func__, [&] {
    const StreamPtr stream = find_stream(handle);
    return query(device_of(stream), end_of(stream));
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return driver_call(__func__, [&] {
    const StreamPtr stream = find_stream(handle);
    return wait_on_host(device_of(stream), end_of(stream));
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return driver_call(__func__, [&] {
    require(function, CUDA_ERROR_INVALID_VALUE, "the function is null");
    return launch(find_stream_in_context(stream), nullptr, [=] { function(argument); });
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return driver_call(__func__, [&] {
    constexpr unsigned kKnown = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING;
    require((flags & ~kKnown) == 0, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    *event = created_events().add(std::make_shared<Event>(require_context()));
    return CUDA_SUCCESS;
  });
}

CUresult cuEventDestroy(CUevent event) {
  return driver_call(__func__, [&] {
    created_events().get(event, "event");
    created_events().remove(event);
    return CUDA_SUCCESS;
  });
}

CUresult cuEventRecord(CUevent event_handle, CUstream stream_handle) {
  return driver_call(__func__, [&] {
    const auto event = created_events().get(event_handle, "event");
    const StreamPtr stream = find_stream_in_context(stream_handle);
    require(event->device == device_of(stream), CUDA_ERROR_INVALID_HANDLE,
            "the event and the stream belong to different contexts");
    event->set_record(enqueue(stream, {}));
    return CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent handle) {
  return driver_call(__func__, [&] {
    const auto event = created_events().get(handle, "event");
    require(
        capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL || !option(event->device, Option::kCapturing),
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "another thread is capturing a graph");
    return query(event->device, event->record());
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return driver_call(__func__, [&] {
    const auto event = created_events().get(handle, "event");
    return wait_on_host(event->device, event->record());
  });
}

CUresult stand_in_compute(int device, CUstream handle, long nanoseconds) {
  return driver_call(__func__, [&] {
    require(device >= 0 && device < kDevices, CUDA_ERROR_INVALID_DEVICE, "there is no such device");
    require(nanoseconds >= 0, CUDA_ERROR_INVALID_VALUE, "the duration is negative");
    const StreamPtr stream = find_stream(handle, device);
    require(device_of(stream) == device, CUDA_ERROR_INVALID_HANDLE,
            "the stream is another device's");
    return launch(stream, computing(device, nanoseconds),
                  [=] { sleep_until(now() + nanoseconds); });
  });
}

}  // extern "C"
}  // namespace stand_in
