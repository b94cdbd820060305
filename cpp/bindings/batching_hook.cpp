#include "bindings/batching_hook.h"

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

PyMethodDef definition{"perseus_gradient_hook", append, METH_O, nullptr};

}  // namespace

py::object batching_hook(py::list items, py::list due, py::object on_due, py::list probes,
                         py::set samples) {
  // In a tuple, the garbage collector can see what the function holds.
  const py::tuple state = py::make_tuple(items, due, on_due, probes, samples);
  PyObject* const function = PyCFunction_New(&definition, state.ptr());
  if (!function) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace perseus
