#pragma once

#include <pybind11/pybind11.h>

#include <future>

namespace perseus {

// Runs `call` with the GIL held. A Python exception becomes one that needs no GIL.
// For functions that are written in C, in which Python runs no signal's handler.
template <typename Call>
auto call_built_ins(const Call& call) {
  pybind11::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const pybind11::error_already_set& error) {
    if (error.matches(PyExc_MemoryError)) throw std::runtime_error("out of memory");  // has no text
    throw std::runtime_error(pybind11::str(error.value()));
  }
}

// The same for Python code, which a caller who works in the engine hands to a new thread. A handler
// could else run in the middle of a collective, where its exception would end the job, and its
// shutdown would wait for itself.
template <typename Call>
auto call_python(const Call& call) {
  const auto run = [&] { return call_built_ins(call); };
  const bool is_caller = PyGILState_GetThisThreadState() != nullptr && !PyGILState_Check();
  return is_caller ? std::async(std::launch::async, run).get() : run();
}

}  // namespace perseus
