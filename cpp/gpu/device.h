#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "gpu/driver.h"
#include "gpu/place.h"

namespace perseus {

using Memory = std::shared_ptr<std::byte>;
using OwnedStream = std::shared_ptr<CUstream_st>;

// One GPU, in the primary context that torch uses too. Any thread may call, inside a Scope.
// Streams and memory keep the device alive, and may be dropped outside a Scope.
class Device : public std::enable_shared_from_this<Device> {
 public:
  // Makes the context current on this thread for a while.
  class Scope {
   public:
    explicit Scope(const Device& device);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Device& device_;
  };

  explicit Device(int ordinal);
  ~Device();

  const cuda::Driver driver;
  const int ordinal;

  std::string uuid() const;
  std::string bus_id() const;
  size_t free_memory() const;

  // Of high priority, and with no ties to the default stream.
  OwnedStream new_stream();
  // Dropping either kind of memory waits for the whole device. Kernels can use both.
  Memory allocate(size_t bytes);
  Memory allocate_pinned(size_t bytes);

  bool is_capturing(cuda::Stream stream) const;
  Mark mark(cuda::Stream stream);
  bool has_passed(const Mark& mark) const;
  bool has_passed(const std::vector<Mark>& marks) const;
  void make_wait(cuda::Stream stream, const Mark& mark) const;

  // Returns when the stream is empty or broken. For the way out of a failure.
  void drain(cuda::Stream stream) const;

  // Owns what `release(driver, resource)` lets go of.
  template <typename Resource, typename Release>
  std::shared_ptr<Resource> own(Resource* resource, Release release) {
    return {resource, [self = shared_from_this(), release](Resource* owned) {
              self->quietly([&] { release(self->driver, owned); });
            }};
  }

  // A Scope for clean-ups, which also run after a fault, or when the driver has shut down.
  template <typename Action>
  void quietly(Action action) const {
    cuda::Context popped;
    if (driver.push_context.unchecked(context_) != cuda::kSuccess) return;
    action();
    driver.pop_context.unchecked(&popped);
  }

 private:
  int handle_ = 0;
  cuda::Context context_ = nullptr;

  std::mutex mutex_;
  std::vector<cuda::Event> events_;
  std::vector<cuda::Event> spare_events_;
};

}  // namespace perseus
