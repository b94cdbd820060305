#include "gpu/device.h"

#include <algorithm>

#include "support/napper.h"

namespace perseus {

Device::Scope::Scope(const Device& device) : device_(device) {
  device.driver.push_context(device.context_);
}

Device::Scope::~Scope() {
  cuda::Context popped;
  device_.driver.pop_context.unchecked(&popped);
}

Device::Device(int ordinal) : ordinal(ordinal) {
  driver.init(0);
  driver.get_device(&handle_, ordinal);
  driver.retain_context(&context_, handle_);
}

Device::~Device() {
  quietly([this] {
    for (cuda::Event event : events_) driver.destroy_event.unchecked(event);
  });
  driver.release_context.unchecked(handle_);
}

std::string Device::uuid() const {
  std::string bytes(cuda::kUuidBytes, '\0');
  driver.get_uuid(reinterpret_cast<CUuuid_st*>(bytes.data()), handle_);
  return bytes;
}

std::string Device::bus_id() const {
  char text[32];
  driver.get_bus_id(text, sizeof text, handle_);
  return text;
}

size_t Device::free_memory() const {
  size_t free, total;
  driver.get_memory(&free, &total);
  return free;
}

OwnedStream Device::new_stream() {
  int lowest, highest;
  driver.get_priorities(&lowest, &highest);
  cuda::Stream stream;
  driver.create_stream(&stream, cuda::kStreamNonBlocking, highest);
  return own(stream, [](const auto& calls, auto owned) { calls.destroy_stream.unchecked(owned); });
}

Memory Device::allocate(size_t bytes) {
  cuda::Address address;
  const int result = driver.allocate.unchecked(&address, bytes);
  if (result == cuda::kOutOfMemory) {
    throw GpuError("cuda:" + std::to_string(ordinal) +
                   " is out of memory, with no room for Perseus's buffers. They are made at the "
                   "first collectives on it: have those earlier, call "
                   "torch.cuda.empty_cache() before it, or lower PERSEUS_ALLREDUCE_STREAMS");
  }
  if (result != cuda::kSuccess) cuda::throw_error(driver.allocate.symbol, result);
  return own(reinterpret_cast<std::byte*>(address),
             [](const auto& calls, auto owned) { calls.free.unchecked(cuda::address_of(owned)); });
}

Memory Device::allocate_pinned(size_t bytes) {
  void* memory;
  driver.allocate_pinned(&memory, bytes, cuda::kHostAllocDeviceMap);
  return own(static_cast<std::byte*>(memory),
             [](const auto& calls, auto owned) { calls.free_pinned.unchecked(owned); });
}

bool Device::is_capturing(cuda::Stream stream) const {
  int capture;
  driver.is_capturing(stream, &capture);
  return capture != cuda::kNotCapturing;
}

// An event can be used again at once: a stream's wait is for the record that it has seen.
Mark Device::mark(cuda::Stream stream) {
  cuda::Event event;
  {
    std::lock_guard lock(mutex_);
    if (spare_events_.empty()) {
      driver.create_event(&event, cuda::kEventDisableTiming);
      events_.push_back(event);
    } else {
      event = spare_events_.back();
      spare_events_.pop_back();
    }
  }
  Mark mark(event, [device = weak_from_this()](cuda::Event spare) {
    if (const auto self = device.lock()) {
      std::lock_guard lock(self->mutex_);
      self->spare_events_.push_back(spare);
    }
  });
  driver.record_event(event, stream);
  return mark;
}

// In the usual mode a query fails, and spoils the graph, while any thread of the program captures.
bool Device::has_passed(const Mark& mark) const {
  int mode = cuda::kCaptureModeRelaxed;
  driver.swap_capture_mode(&mode);
  const int result = driver.query_event.unchecked(mark.get());
  driver.swap_capture_mode(&mode);
  if (result != cuda::kSuccess && result != cuda::kNotReady) {
    cuda::throw_error(driver.query_event.symbol, result);
  }
  return result == cuda::kSuccess;
}

bool Device::has_passed(const std::vector<Mark>& marks) const {
  return std::all_of(marks.begin(), marks.end(), [&](const Mark& m) { return has_passed(m); });
}

void Device::make_wait(cuda::Stream stream, const Mark& mark) const {
  driver.wait_for_event(stream, mark.get(), 0);
}

void Device::drain(cuda::Stream stream) const {
  quietly([&] {
    for (Napper napper; driver.query_stream.unchecked(stream) == cuda::kNotReady;) napper.nap();
  });
}

}  // namespace perseus
