#include "bindings/python_errors.h"

#include "support/errors.h"

namespace py = pybind11;

namespace perseus {
namespace {

constexpr const char* kKindNames[] = {"failed", "lost", "silent", "left", "stalled"};
static_assert(std::size(kKindNames) == Failure::kKindCount);

void set_error(const char* name, const std::string& text, const std::optional<Failure>& failure) {
  const py::object type = py::module_::import("perseus.errors").attr(name);
  PyErr_SetObject(type.ptr(), type(decoded(text), to_python(failure)).ptr());
}

}  // namespace

py::object decoded(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "replace");
}

py::object to_python(const std::optional<Failure>& failure) {
  if (!failure) return py::none();
  const auto module = py::module_::import("perseus.failure");
  py::object rank = py::none();
  if (failure->rank != Failure::kNobody) rank = py::int_(failure->rank);
  return module.attr("Failure")(module.attr("FailureKind")(kKindNames[failure->kind]), rank,
                                decoded(failure->host), decoded(failure->text));
}

void translate_errors(std::exception_ptr error) {
  try {
    std::rethrow_exception(error);
  } catch (const ShutdownError& cause) {
    set_error("ShutdownError", cause.failure.text, cause.failure);
  } catch (const JobError& cause) {
    set_error("HorovodInternalError", cause.failure.text, cause.failure);
  } catch (const MismatchError& cause) {
    set_error("MismatchError", cause.what(), std::nullopt);
  }
}

}  // namespace perseus
