#pragma once

#include <pybind11/pybind11.h>

#include "engine/operation.h"

namespace perseus {

// While a profiler runs, `begin(kind, role, bytes)` is called for each operation, and what that
// returns is called at its end. None turns it off. All calls here need the GIL.
void profile_with(pybind11::object begin);
bool is_profiling();

// An operation in the profile, from just before it is submitted.
class ProfiledRange {
 public:
  explicit ProfiledRange(const Request& request);
  ProfiledRange(const ProfiledRange&) = delete;
  ~ProfiledRange();

  void end();

  // These two have it end with the operation instead, on another thread. Torch then knows that it
  // overlaps the caller's own work.
  void prepare_to_follow(Request& request) const;
  void follow(OperationPtr operation);

 private:
  pybind11::object end_;
};

}  // namespace perseus
