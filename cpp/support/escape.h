#pragma once

#include <functional>
#include <stdexcept>
#include <utility>

#include "support/bell.h"

namespace perseus {

// A caller's way out of a collective that it runs itself, and in which another rank has stopped.
// The collective cannot be resumed, so taking it ends the job. It holds on the thread that made it.
class Escape {
 public:
  explicit Escape(const std::function<bool()>& is_wanted)
      : outer_(std::exchange(is_wanted_, is_wanted ? &is_wanted : nullptr)) {}
  Escape(const Escape&) = delete;
  ~Escape() { is_wanted_ = outer_; }

  // Whether this thread is such a caller, and so has nothing else to do.
  static bool is_at_hand() { return is_wanted_ != nullptr; }

  // With no lock held. A short stall is sat out, since the job can then go on.
  static void check(Duration stalled) {
    if (stalled >= std::chrono::seconds(1) && is_wanted_ && (*is_wanted_)()) {
      throw std::runtime_error("it was interrupted in the middle of a collective");
    }
  }

 private:
  static inline thread_local const std::function<bool()>* is_wanted_ = nullptr;
  const std::function<bool()>* outer_;
};

}  // namespace perseus
