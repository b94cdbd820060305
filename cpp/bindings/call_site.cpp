#include "bindings/call_site.h"

#include <pybind11/pybind11.h>

#include <atomic>
#include <set>
#include <unordered_map>

namespace py = pybind11;

namespace perseus {
namespace {

// Code that is generated at run time may have ever new names.
constexpr size_t kMostFiles = 10'000;

std::atomic<unsigned long> calling_thread{0};

template <typename Pointer>
py::object stolen(Pointer* pointer) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(pointer));
}

bool is_librarys(const py::object& frame) {
  const py::object name = frame.attr("f_globals").attr("get")("__name__");
  if (!PyUnicode_Check(name.ptr())) return false;
  const py::object package = name.attr("partition")(".")[py::int_(0)];
  for (const char* each : {"perseus", "torch", "contextlib", "functools", "threading"}) {
    if (PyUnicode_CompareWithASCIIString(package.ptr(), each) == 0) return true;
  }
  return false;
}

// Null for a library's frame. This runs for each frame of each collective, so it goes by the
// address of the file's name, and keeps that name alive.
const std::string* programs_file(const py::object& frame) {
  static auto& known = *new std::unordered_map<PyObject*, const std::string*>;
  static auto& paths = *new std::set<std::string>;
  const py::object code = stolen(PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(frame.ptr())));
  const py::handle name = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
  if (const auto found = known.find(name.ptr()); found != known.end()) return found->second;
  if (known.size() >= kMostFiles) return nullptr;
  const std::string* path = nullptr;
  if (!is_librarys(frame)) {
    const auto encoded = name.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
    path = &*paths.insert(encoded).first;
  }
  return known[name.inc_ref().ptr()] = path;
}

}  // namespace

CallSite find_call_site() {
  calling_thread.store(PyThread_get_thread_ident(), std::memory_order_relaxed);
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (const std::string* file = programs_file(frame)) return {file, PyFrame_GetLineNumber(raw)};
    frame = stolen(PyFrame_GetBack(raw));
  }
  return {};
}

unsigned long last_calling_thread() { return calling_thread.load(std::memory_order_relaxed); }

}  // namespace perseus
