#pragma once

#include <deque>

#include "gpu/device.h"
#include "monitor/timeline.h"

namespace perseus {

// The host runs ahead of its GPU, so it is the program's stream that waits for a collective. This
// tells the meter for how long, to within the pauses of the thread that polls it.
class StreamWaits {
 public:
  struct Item {
    std::shared_ptr<Device> device;
    Mark reached;  // in the stream, just before its wait
    std::function<bool()> is_over;
    std::function<Meter::Wait::Subject()> describe;
  };

  explicit StreamWaits(Timeline& timeline) : timeline_(timeline) {}

  // Any thread may call.
  void add(Item item);

  // For the thread that launches.
  void poll();
  void clear();

 private:
  void end_wait();

  Timeline& timeline_;
  std::mutex mutex_;
  std::deque<Item> items_;
  std::optional<Meter::Wait> waiting_;  // for the first of them
};

}  // namespace perseus
