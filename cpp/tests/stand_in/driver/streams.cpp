#include "tests/stand_in/driver/streams.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "tests/stand_in/driver/ledger.h"

namespace stand_in {

struct Queued : Work {
  Time enqueued_at;
  std::optional<Time> first_polled = {};
};

struct Span {
  Time start, end;
};

struct Stream {
  int device = 0;
  uint64_t number = 0;
  bool blocking = false;
  bool closed = false;
  std::deque<Queued> queue;         // the work that has not ended
  std::vector<Span> spans{{0, 0}};  // by position, of the work that has started
  uint64_t forced = 0, released = 0, started = 0, ended = 0;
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

// Moves a mark up to the goal, and in other streams up to what the goal depends on.
void advance(uint64_t Stream::* mark, const Point& goal) {
  for (std::vector<Point> needed{goal}; !needed.empty();) {
    const Point point = std::move(needed.back());
    needed.pop_back();
    if (!point.stream || *point.stream.*mark >= point.position) continue;
    for (Stream& stream = *point.stream; stream.*mark < point.position; ++(stream.*mark)) {
      const Work& work = stream.queue[stream.*mark - stream.ended];
      needed.insert(needed.end(), work.after_end_of.begin(), work.after_end_of.end());
      needed.push_back(work.after_start_of);
    }
    point.stream->has_work.notify_one();
  }
}

void force(const Point& goal) { advance(&Stream::forced, goal); }

void force_and_release(const Point& goal) {
  force(goal);
  advance(&Stream::released, goal);
}

void follow_options(const StreamPtr& stream) {
  if (!option(stream->device, Option::kHoldMs)) {
    stream->released = stream->enqueued();
    stream->has_work.notify_one();
  }
  if (!option(stream->device, Option::kLazy)) force({stream, stream->enqueued()});
}

void count_synchronization(int device) {
  count(device, Counter::kDeviceSynchronizations);
  count(device, Counter::kHostWaits);
}

void await(Lock& lock, const Point& point, uint64_t Stream::* progress = &Stream::ended) {
  if (!point.stream) return;
  point.stream->has_moved.wait(lock, [&] { return *point.stream.*progress >= point.position; });
}

Span span_of(const Point& point) {
  return point.stream ? point.stream->spans[point.position] : Span{0, 0};
}

Time start_of(const Queued& work, const Stream& stream) {
  Time start =
      std::max({work.enqueued_at, stream.spans.back().end, span_of(work.after_start_of).start});
  for (const Point& point : work.after_end_of) start = std::max(start, span_of(point).end);
  return start;
}

// Returns its end.
Time perform(Work& work, Time start) {
  if (const Timing timing = std::exchange(work.timing, nullptr)) {
    const Time end = timing(start);
    sleep_until(end);
    return end;
  }
  if (!work.run) return start;
  std::exchange(work.run, nullptr)();
  return now();
}

void run_next(Lock& lock, Stream& stream) {
  auto& device = the<Scheduler>().devices[stream.device];
  Queued work = std::move(stream.queue.front());
  for (const Point& point : work.after_end_of) await(lock, point);
  await(lock, work.after_start_of, &Stream::started);

  // The delay comes before the slot, so that streams which race for it win in varying order.
  const uint64_t drawn = draw(stream.device, stream.number, stream.ended);
  lock.unlock();
  if (!is_timed(stream.device)) dawdle(drawn);
  lock.lock();
  if (work.takes_collective_slot) {
    device.has_slot.wait(
        lock, [&] { return device.slots_taken < option(stream.device, Option::kCollectiveSlots); });
    ++device.slots_taken;
    stream.has_moved.notify_all();
  }
  const Time start = start_of(work, stream);
  stream.spans.push_back({start, start});
  ++stream.started;

  lock.unlock();
  const Time end = perform(work, start);
  lock.lock();
  stream.spans.back().end = end;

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
    if (std::min(stream->forced, stream->released) > stream->ended) {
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
  stream->queue.push_back({std::move(work), now()});
  follow_options(stream);
  return {stream, stream->enqueued()};
}

Point end_of(const StreamPtr& stream) {
  Lock lock = lock_streams();
  return {stream, stream->enqueued()};
}

void demand(const Point& point) {
  Lock lock = lock_streams();
  force(point);
}

void await_as_default_stream(const Point& point) {
  Lock lock = lock_streams();
  force(point);
  await(lock, point);
}

bool poll(const Point& point) {
  Lock lock = lock_streams();
  if (!point.stream || point.stream->ended >= point.position) return true;
  force(point);
  Stream& stream = *point.stream;
  const Time hold = option(stream.device, Option::kHoldMs) * 1'000'000;
  if (stream.released >= point.position || hold == 0) return false;
  auto& since = stream.queue[point.position - 1 - stream.ended].first_polled;
  if (!since) since = now();
  if (now() - *since >= hold) {
    count(stream.device, Counter::kHostWaits);
    force_and_release(point);
  }
  return false;
}

void synchronize(int device, const Point& point) {
  count_synchronization(device);
  Lock lock = lock_streams();
  force_and_release(point);
  await(lock, point);
}

void synchronize_device(int device) {
  count_synchronization(device);
  Lock lock = lock_streams();
  std::vector<Point> ends;
  for (const StreamPtr& stream : the<Scheduler>().devices[device].streams) {
    ends.push_back({stream, stream->enqueued()});
    force_and_release(ends.back());
  }
  for (const Point& end : ends) await(lock, end);
}

void apply_options_to_streams() {
  Lock lock = lock_streams();
  for (auto& device : the<Scheduler>().devices) {
    device.has_slot.notify_all();
    for (const StreamPtr& stream : device.streams) follow_options(stream);
  }
}

bool inside_stream() { return is_stream_thread; }

}  // namespace stand_in
