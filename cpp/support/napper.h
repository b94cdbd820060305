#pragma once

#include <algorithm>
#include <thread>

#include "support/bell.h"

namespace perseus {

// Paces a loop that polls. The pause grows with the wait, so it adds little to a wait of any
// length.
class Napper {
 public:
  Duration pause() const {
    using namespace std::chrono_literals;
    const Duration waited = Clock::now() - since_;
    return waited < 100us ? Duration::zero() : std::clamp<Duration>(waited / 64, 20us, 2ms);
  }

  void nap() const {
    const Duration length = pause();
    length == Duration::zero() ? std::this_thread::yield() : std::this_thread::sleep_for(length);
  }

 private:
  Clock::time_point since_ = Clock::now();
};

}  // namespace perseus
