#include "bindings/gradient_hooks.h"

namespace py = pybind11;

namespace perseus {
namespace {

bool take_samples(PyObject* probes, PyObject* samples) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(probes); ++i) {
    const auto probe = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(probes, i));
    const auto sample = py::reinterpret_steal<py::object>(PyObject_CallNoArgs(probe.ptr()));
    if (!sample || PySet_Add(samples, sample.ptr()) != 0) return false;
  }
  return true;
}

PyObject* append(PyObject* state, PyObject* item) {
  if (!take_samples(PyTuple_GET_ITEM(state, 3), PyTuple_GET_ITEM(state, 4))) return nullptr;
  PyObject* const items = PyTuple_GET_ITEM(state, 0);
  PyObject* const due = PyList_GetItem(PyTuple_GET_ITEM(state, 1), 0);
  if (!due || PyList_Append(items, item) != 0) return nullptr;
  const Py_ssize_t count = PyLong_AsSsize_t(due);
  if (count == -1 && PyErr_Occurred()) return nullptr;
  if (PyList_GET_SIZE(items) < count) Py_RETURN_NONE;
  return PyObject_CallNoArgs(PyTuple_GET_ITEM(state, 2));
}

PyObject* pass_gate(PyObject* state, PyObject* argument) {
  PyObject* const key = PyTuple_GET_ITEM(state, 1);
  const int was_free = PySet_Discard(PyTuple_GET_ITEM(state, 0), key);
  if (was_free < 0) return nullptr;
  if (was_free) Py_RETURN_NONE;
  const auto ignored = py::reinterpret_steal<py::object>(
      PyObject_CallFunctionObjArgs(PyTuple_GET_ITEM(state, 2), key, argument, nullptr));
  if (!ignored) return nullptr;
  Py_RETURN_NONE;
}

PyMethodDef batching{"perseus_gradient_hook", append, METH_O, nullptr};
PyMethodDef gated{"perseus_gated_hook", pass_gate, METH_O, nullptr};

// In a tuple, the garbage collector can see what the function holds.
py::object builtin(PyMethodDef& definition, const py::tuple& state) {
  PyObject* const function = PyCFunction_New(&definition, state.ptr());
  if (!function) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace

py::object batching_hook(py::list items, py::list due, py::object on_due, py::list probes,
                         py::set samples) {
  return builtin(batching, py::make_tuple(items, due, on_due, probes, samples));
}

py::object gated_hook(py::set free, py::object key, py::object callback) {
  return builtin(gated, py::make_tuple(free, key, callback));
}

}  // namespace perseus
