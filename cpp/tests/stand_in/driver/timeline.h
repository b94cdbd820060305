// How long work takes on a timed device.
//
// Work starts when what it depends on has ended, by the clock and not by when a thread woke up.
// So a thread that sleeps too long delays only the host's news of the work, and no later work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace stand_in {

// Nanoseconds, on a clock that all processes share.
using Time = int64_t;

Time now();
void sleep_until(Time time);

bool is_timed(int device);

// From a piece of work's start to its end.
using Timing = std::function<Time(Time start)>;

// The kernels of a device take turns, whatever their streams, so none is hidden behind another.
Timing computing(int device, Time duration);
Timing accessing_memory(int device, size_t bytes);
Timing copying_over_pcie(int device, size_t bytes);
// All communicators of a device take turns on its link. Only their latencies overlap.
Timing using_link(int device, double bytes);

}  // namespace stand_in
