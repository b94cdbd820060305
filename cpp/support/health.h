#pragma once

#include <atomic>
#include <mutex>

#include "support/errors.h"
#include "support/topology.h"
#include "support/wakeup.h"

namespace perseus {

// Whether this rank's job has failed. Whatever waits for another rank checks it.
class Health {
 public:
  // A failure wakes the control thread, which tells the other ranks.
  Health(const Topology& topology, const Wakeup& control)
      : topology_(topology), control_(control) {}

  // The first cause stays, since later ones are its consequences.
  void fail(Failure cause);
  // Names this rank as the culprit.
  void fail_here(const std::exception& error);
  // A link that breaks may be another rank's doing. This waits a moment for word of that.
  void await_diagnosis() const;

  bool failed() const { return failed_.load(); }

  // These two are valid once failed() is true.
  const Failure& cause() const { return cause_; }
  std::exception_ptr error() const { return std::make_exception_ptr(JobError(cause_)); }

  void check() const {
    if (failed()) throw JobError(cause_);
  }

 private:
  const Topology& topology_;
  const Wakeup& control_;
  std::mutex mutex_;
  std::atomic<bool> failed_{false};
  Failure cause_;
};

}  // namespace perseus
