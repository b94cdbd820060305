// Streams: queues of work, each run by a thread of its own.
//
// Work runs once it is *forced*. That happens as it is enqueued, except on a lazy device, where
// it takes a query or a wait that depends on the work. What is enqueued on a held device must
// also be *released*, which only its own host can do.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "tests/stand_in/driver/timeline.h"

namespace stand_in {

struct Stream;
using StreamPtr = std::shared_ptr<Stream>;

// The first `position` pieces of work of a stream. With no stream, a point that is always reached.
struct Point {
  StreamPtr stream;
  uint64_t position = 0;
};

struct Work {
  std::function<void()> run;
  std::vector<Point> after_end_of;
  Point after_start_of;
  bool takes_collective_slot = false;
  Timing timing = nullptr;  // in place of `run`
};

// A blocking stream takes turns with its device's default stream.
StreamPtr open_stream(int device, bool blocking);
// Its remaining work still runs.
void close_stream(const StreamPtr& stream);
StreamPtr default_stream(int device);
int device_of(const StreamPtr& stream);

Point enqueue(const StreamPtr& stream, Work work);
Point end_of(const StreamPtr& stream);

// These force the work before the point, and release none.
void demand(const Point& point);
void await_as_default_stream(const Point& point);

// The host's waits, which also release it. A poll does once the point has been polled for hold_ms.
bool poll(const Point& point);
void synchronize(int device, const Point& point);
void synchronize_device(int device);

// Lets work run that a change of options has released.
void apply_options_to_streams();

// Whether the calling thread is a stream's.
bool inside_stream();

}  // namespace stand_in
