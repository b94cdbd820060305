#pragma once

#include <pybind11/pybind11.h>

namespace perseus {

// The process's counters and its profile, and a job's timeline. It also sends the core's messages
// to Python's logger.
void define_monitoring(pybind11::module_& module);

}  // namespace perseus
