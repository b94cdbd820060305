#pragma once

#include <pybind11/pybind11.h>

namespace perseus {

// One of Python's frames, or none beyond the outermost. With the GIL held; it runs no bytecode.
class PythonFrame {
 public:
  explicit PythonFrame(pybind11::object frame) : frame_(std::move(frame)) {}

  explicit operator bool() const { return static_cast<bool>(frame_); }
  PythonFrame caller() const { return PythonFrame(stolen(PyFrame_GetBack(raw()))); }

  int line() const { return PyFrame_GetLineNumber(raw()); }
  pybind11::handle file() const { return code()->co_filename; }
  pybind11::handle function() const { return code()->co_name; }
  pybind11::object module() const { return frame_.attr("f_globals").attr("get")("__name__"); }

 private:
  static pybind11::object stolen(void* object) {
    return pybind11::reinterpret_steal<pybind11::object>(static_cast<PyObject*>(object));
  }
  PyFrameObject* raw() const { return reinterpret_cast<PyFrameObject*>(frame_.ptr()); }
  // The frame keeps it alive.
  PyCodeObject* code() const {
    return reinterpret_cast<PyCodeObject*>(stolen(PyFrame_GetCode(raw())).ptr());
  }

  pybind11::object frame_;
};

// A path need not be valid Unicode.
inline std::string encoded(pybind11::handle text) {
  return text.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

}  // namespace perseus
