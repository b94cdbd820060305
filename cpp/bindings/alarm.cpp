#include "bindings/alarm.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/python_errors.h"
#include "support/threads.h"

namespace py = pybind11;

namespace perseus {
namespace {

py::module_ import_helpers() { return py::module_::import("perseus.runtime.alarm"); }

}  // namespace

// When it rings there is no time to read a file.
Alarm::Alarm() { import_helpers(); }

void Alarm::ring(const Failure& cause) {
  cause_ = cause;
  has_rung_ = true;
  if (is_stopped_) return;
  is_ringing_ = true;
  start_thread("perseus-alarm", [self = shared_from_this()] {
    self->keep_trying();
    self->is_ringing_ = false;
  }).detach();
}

void Alarm::keep_trying() {
  const py::gil_scoped_acquire gil;
  try {
    while (!is_stopped_ && !try_to_raise()) {
      const py::gil_scoped_release no_gil;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable(__func__);
  }
}

bool Alarm::try_to_raise() {
  const auto helpers = import_helpers();
  const py::object error = helpers.attr("class_that_makes")(to_python(cause_));
  const py::object thread = helpers.attr("thread_to_interrupt")(threads_);
  if (thread.is_none() || is_stopped_) return false;
  raised_in_ = thread.cast<unsigned long>();
  PyThreadState_SetAsyncExc(raised_in_, error.ptr());
  return true;
}

void Alarm::note_thread() {
  const unsigned long own = PyThread_get_thread_ident();
  if (!threads_.empty() && threads_.back() == own) return;
  threads_.erase(std::remove(threads_.begin(), threads_.end(), own), threads_.end());
  threads_.push_back(own);
}

void Alarm::note_heard() {
  is_heard_ = true;
  stop();
}

void Alarm::silence() {
  stop();
  if (!raised_in_) return;
  const py::tuple handled = py::module_::import("sys").attr("exc_info")();
  is_heard_ |= !handled[0].is_none();
}

void Alarm::stop() {
  is_stopped_ = true;
  if (raised_in_) PyThreadState_SetAsyncExc(raised_in_, nullptr);
}

}  // namespace perseus
