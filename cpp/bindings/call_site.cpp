#include "bindings/call_site.h"

#include <pybind11/pybind11.h>

#include <atomic>
#include <set>
#include <unordered_map>

#include "bindings/python_frame.h"

namespace py = pybind11;

namespace perseus {
namespace {

// Code that is generated at run time may have ever new names.
constexpr size_t kMostFiles = 10'000;

std::atomic<unsigned long> calling_thread{0};

bool is_librarys(const PythonFrame& frame) {
  const py::object name = frame.module();
  if (!PyUnicode_Check(name.ptr())) return false;
  const py::object package = name.attr("partition")(".")[py::int_(0)];
  for (const char* each : {"perseus", "torch", "contextlib", "functools", "threading"}) {
    if (PyUnicode_CompareWithASCIIString(package.ptr(), each) == 0) return true;
  }
  return false;
}

// Null for a library's frame. This runs for each frame of each collective, so it goes by the
// address of the file's name, and keeps that name alive.
const std::string* programs_file(const PythonFrame& frame) {
  static auto& known = *new std::unordered_map<PyObject*, const std::string*>;
  static auto& paths = *new std::set<std::string>;
  const py::handle name = frame.file();
  if (const auto found = known.find(name.ptr()); found != known.end()) return found->second;
  if (known.size() >= kMostFiles) return nullptr;
  const std::string* path = is_librarys(frame) ? nullptr : &*paths.insert(encoded(name)).first;
  return known[name.inc_ref().ptr()] = path;
}

}  // namespace

CallSite find_call_site() {
  calling_thread.store(PyThread_get_thread_ident(), std::memory_order_relaxed);
  auto* const innermost = reinterpret_cast<PyObject*>(PyEval_GetFrame());
  for (PythonFrame frame(py::reinterpret_borrow<py::object>(innermost)); frame;
       frame = frame.caller()) {
    if (const std::string* file = programs_file(frame)) return {file, frame.line()};
  }
  return {};
}

unsigned long last_calling_thread() { return calling_thread.load(std::memory_order_relaxed); }

}  // namespace perseus
