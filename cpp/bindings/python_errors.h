#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "support/failure.h"

namespace perseus {

// A name, or a transport's message, need not be valid UTF-8.
pybind11::object decoded(const std::string& text);

// A perseus.failure.Failure, or None.
pybind11::object to_python(const std::optional<Failure>& failure);

// Sets Python's error to a class of perseus.errors, if the exception is one of the core's.
void translate_errors(std::exception_ptr error);

}  // namespace perseus
