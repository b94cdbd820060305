#pragma once

#include <pybind11/pybind11.h>

namespace perseus {

// Sets Python's error to a class of perseus.errors.
inline void set_error(const char* type, const char* cause) {
  // A name, or a transport's message, need not be valid UTF-8.
  const auto text = pybind11::bytes(cause).attr("decode")("utf-8", "replace");
  PyErr_SetObject(pybind11::module_::import("perseus.errors").attr(type).ptr(), text.ptr());
}

}  // namespace perseus
