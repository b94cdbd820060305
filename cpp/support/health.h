#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "support/errors.h"

namespace perseus {

// Whether this rank's job has failed. Whatever waits for another rank checks it.
class Health {
 public:
  // The first cause stays, since later ones are its consequences.
  void fail(const std::string& cause) {
    std::lock_guard lock(mutex_);
    if (failed()) return;
    cause_ = cause;
    failed_.store(true);
  }

  bool failed() const { return failed_.load(); }

  // Valid once failed() is true.
  const std::string& cause() const { return cause_; }

  void check() const {
    if (failed()) throw JobError(cause_);
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> failed_{false};
  std::string cause_;
};

}  // namespace perseus
