#include "tests/stand_in/driver/streams.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "tests/stand_in/driver/ledger.h"

namespace stand_in {

struct Stream {
  int device = 0;
  uint64_t number = 0;
  bool blocking = false;
  bool closed = false;
  std::deque<Work> queue;  // the work that has not ended
  uint64_t forced = 0, started = 0, ended = 0;
  std::condition_variable has_work, has_moved;

  uint64_t enqueued() const { return ended + queue.size(); }
};

namespace {

using Lock = std::unique_lock<std::mutex>;

struct Scheduler {
  struct Device {
    StreamPtr default_stream;
    std::vector<StreamPtr> streams;
    long slots_taken = 0;
    std::condition_variable has_slot;
  };
  std::mutex mutex;  // guards every stream too
  Device devices[kDevices];
};

thread_local bool is_stream_thread = false;

Lock lock_streams() { return Lock(the<Scheduler>().mutex); }

void force(const Point& goal) {
  for (std::vector<Point> needed{goal}; !needed.empty();) {
    const Point point = std::move(needed.back());
    needed.pop_back();
    if (!point.stream || point.stream->forced >= point.position) continue;
    for (Stream& stream = *point.stream; stream.forced < point.position; ++stream.forced) {
      const Work& work = stream.queue[stream.forced - stream.ended];
      needed.insert(needed.end(), work.after_end_of.begin(), work.after_end_of.end());
      needed.push_back(work.after_start_of);
    }
    point.stream->has_work.notify_one();
  }
}

void await(Lock& lock, const Point& point, uint64_t Stream::* progress = &Stream::ended) {
  if (!point.stream) return;
  point.stream->has_moved.wait(lock, [&] { return *point.stream.*progress >= point.position; });
}

void run_next(Lock& lock, Stream& stream) {
  auto& device = the<Scheduler>().devices[stream.device];
  Work work = std::move(stream.queue.front());
  for (const Point& point : work.after_end_of) await(lock, point);
  await(lock, work.after_start_of, &Stream::started);

  // The delay comes before the slot, so that streams which race for it win in varying order.
  const uint64_t drawn = draw(stream.device, stream.number, stream.ended);
  lock.unlock();
  dawdle(drawn);
  lock.lock();
  if (work.takes_collective_slot) {
    device.has_slot.wait(
        lock, [&] { return device.slots_taken < option(stream.device, Option::kCollectiveSlots); });
    ++device.slots_taken;
    stream.has_moved.notify_all();
  }
  ++stream.started;

  lock.unlock();
  if (work.run) work.run();
  work.run = nullptr;
  lock.lock();

  if (work.takes_collective_slot) {
    --device.slots_taken;
    device.has_slot.notify_all();
  }
  stream.queue.pop_front();
  ++stream.ended;
  stream.has_moved.notify_all();
}

void serve(StreamPtr stream) {
  is_stream_thread = true;
  Lock lock = lock_streams();
  while (!stream->closed || !stream->queue.empty()) {
    if (stream->forced > stream->ended) {
      run_next(lock, *stream);
    } else {
      stream->has_work.wait(lock);
    }
  }
  auto& streams = the<Scheduler>().devices[stream->device].streams;
  streams.erase(std::find(streams.begin(), streams.end(), stream));
}

StreamPtr start_stream(int device, bool blocking) {
  auto& streams = the<Scheduler>().devices[device].streams;
  auto stream = std::make_shared<Stream>();
  stream->device = device;
  stream->number = streams.empty() ? 0 : streams.back()->number + 1;
  stream->blocking = blocking;
  streams.push_back(stream);
  std::thread(serve, stream).detach();
  return stream;
}

}  // namespace

StreamPtr open_stream(int device, bool blocking) {
  Lock lock = lock_streams();
  return start_stream(device, blocking);
}

void close_stream(const StreamPtr& stream) {
  Lock lock = lock_streams();
  stream->closed = true;
  stream->has_work.notify_one();
}

StreamPtr default_stream(int device) {
  Lock lock = lock_streams();
  StreamPtr& stream = the<Scheduler>().devices[device].default_stream;
  if (!stream) stream = start_stream(device, true);
  return stream;
}

int device_of(const StreamPtr& stream) { return stream->device; }

Point enqueue(const StreamPtr& stream, Work work) {
  Lock lock = lock_streams();
  if (stream->closed) {
    violation("a stream was destroyed before the work that was meant for it was launched");
    return {};
  }
  const auto& device = the<Scheduler>().devices[stream->device];
  for (const StreamPtr& other : device.streams) {
    if (stream->blocking && other->blocking &&
        (stream == device.default_stream) != (other == device.default_stream)) {
      work.after_end_of.push_back({other, other->enqueued()});
    }
  }
  stream->queue.push_back(std::move(work));
  const Point point{stream, stream->enqueued()};
  if (!option(stream->device, Option::kLazy)) force(point);
  return point;
}

Point end_of(const StreamPtr& stream) {
  Lock lock = lock_streams();
  return {stream, stream->enqueued()};
}

bool reached(const Point& point) {
  Lock lock = lock_streams();
  force(point);
  return !point.stream || point.stream->ended >= point.position;
}

void synchronize(const StreamPtr& stream) {
  count(stream->device, Counter::kDeviceSynchronizations);
  Lock lock = lock_streams();
  const Point end{stream, stream->enqueued()};
  force(end);
  await(lock, end);
}

void synchronize_device(int device) {
  count(device, Counter::kDeviceSynchronizations);
  Lock lock = lock_streams();
  std::vector<Point> ends;
  for (const StreamPtr& stream : the<Scheduler>().devices[device].streams) {
    ends.push_back({stream, stream->enqueued()});
    force(ends.back());
  }
  for (const Point& end : ends) await(lock, end);
}

void apply_options_to_streams() {
  Lock lock = lock_streams();
  for (auto& device : the<Scheduler>().devices) {
    device.has_slot.notify_all();
    for (const StreamPtr& stream : device.streams) {
      if (!option(stream->device, Option::kLazy)) force({stream, stream->enqueued()});
    }
  }
}

bool inside_stream() { return is_stream_thread; }

}  // namespace stand_in
