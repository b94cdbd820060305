#include "bindings/plain_allreduce.h"

#include <pybind11/stl.h>

#include "bindings/channel.h"

namespace py = pybind11;

namespace perseus {
namespace {

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object interned(const char* text) { return owned(PyUnicode_InternFromString(text)); }

py::object call_method(py::handle object, py::handle method) {
  return owned(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

py::object call_method(py::handle object, py::handle method, py::handle argument) {
  return owned(PyObject_CallMethodOneArg(object.ptr(), method.ptr(), argument.ptr()));
}

class PlainAllreduce {
 public:
  using Form = std::tuple<py::object, py::object, Request>;  // by the op and the dtype

  PlainAllreduce(py::object torch, py::object cuda, std::vector<Form> forms)
      : torch_(std::move(torch)), cuda_(std::move(cuda)), forms_(std::move(forms)) {}

  py::object operator()(Channel& channel, py::handle tensor, py::handle name, py::handle op,
                        bool in_place) {
    const py::handle type = py::type::handle_of(tensor);
    if (!(type.is(tensor_type_) || type.is(parameter_type_))) return py::none();
    py::object result = py::reinterpret_borrow<py::object>(tensor);
    if (in_place) {
      const Request* const request = try_to_prepare(tensor, name, op, nullptr);
      if (!request) return py::none();
      if (channel.rank->allreduce_eagerly(*request)) return result;
    }
    // From here on other threads may run. An alias holds on to the memory even if one of them gives
    // the tensor other data.
    const py::object alias = call_method(tensor, detach_);
    const Request* const request = try_to_prepare(alias, name, op, in_place ? nullptr : &result);
    if (!request) return py::none();
    if (!in_place && channel.rank->allreduce_eagerly(*request)) return result;
    Request own = *request;
    channel.submit(std::move(own), {}, py::make_tuple(alias, result), true);
    return result;
  }

 private:
  Request* try_to_prepare(py::handle tensor, py::handle name, py::handle op, py::object* output) {
    try {
      return prepare(tensor, name, op, output);
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;  // the others are for the long way to explain
      return nullptr;
    }
  }

  // Null unless the call is plain. It makes the `output`, if there is one. All threads share the
  // request, so it is valid only until Python code runs.
  Request* prepare(py::handle tensor, py::handle name, py::handle op, py::object* output) {
    if (!(name.is_none() || PyUnicode_CheckExact(name.ptr()))) return nullptr;
    if (!call_method(cuda_, device_of_, tensor).is_none()) return nullptr;
    if (call_method(tensor, is_neg_).ptr() != Py_False) return nullptr;  // it lets go of the GIL
    Request* const request = find_form(op, tensor.attr(dtype_));
    if (!request || tensor.attr(is_cpu_).ptr() != Py_True ||
        call_method(tensor, is_contiguous_).ptr() != Py_True) {
      return nullptr;
    }
    const py::tuple shape = tensor.attr(shape_);
    std::byte* const in = address_of(tensor);
    if (!in) return nullptr;
    if (output) *output = call_method(torch_, empty_like_, tensor);
    std::byte* const out = output ? address_of(*output) : in;
    if (!out) return nullptr;

    Py_ssize_t length = 0;
    const char* const text = name.is_none() ? "" : PyUnicode_AsUTF8AndSize(name.ptr(), &length);
    if (!text) throw py::error_already_set();
    request->name.assign(text, length);
    request->shape.clear();
    size_t count = 1;
    for (const py::handle size : shape) {
      if (!PyLong_CheckExact(size.ptr())) return nullptr;
      count *= request->shape.emplace_back(PyLong_AsLongLong(size.ptr()));
    }
    request->segments = {{in, out, count}};
    return request;
  }

  std::byte* address_of(py::handle tensor) const {
    return reinterpret_cast<std::byte*>(call_method(tensor, data_ptr_).cast<uintptr_t>());
  }

  Request* find_form(py::handle op, const py::object& dtype) {
    for (auto& [its_op, its_dtype, request] : forms_) {
      if (its_dtype.is(dtype) && its_op.is(op)) return &request;
    }
    return nullptr;
  }

  const py::object torch_;
  const py::object cuda_;
  std::vector<Form> forms_;
  const py::object tensor_type_ = torch_.attr("Tensor");
  const py::object parameter_type_ = torch_.attr("nn").attr("Parameter");
  const py::object data_ptr_ = interned("data_ptr"), detach_ = interned("detach"),
                   device_of_ = interned("device_of"), dtype_ = interned("dtype"),
                   empty_like_ = interned("empty_like"), is_contiguous_ = interned("is_contiguous"),
                   is_cpu_ = interned("is_cpu"), is_neg_ = interned("is_neg"),
                   shape_ = interned("shape");
};

// Has pybind11 translate the exception that is being handled, as it would for its own functions.
PyObject* raise_in_python() {
  const py::cpp_function rethrow(
      [error = std::current_exception()] { std::rethrow_exception(error); });
  return PyObject_CallNoArgs(rethrow.ptr());
}

PyObject* call_plain_allreduce(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 5) return PyErr_Format(PyExc_TypeError, "expected 5 arguments, not %zd", count);
  auto& allreduce = *static_cast<PlainAllreduce*>(PyCapsule_GetPointer(capsule, nullptr));
  try {
    auto& channel = py::handle(arguments[0]).cast<Channel&>();
    const bool in_place = arguments[4] == Py_True;
    return allreduce(channel, arguments[1], arguments[2], arguments[3], in_place).release().ptr();
  } catch (const std::exception&) {
    return raise_in_python();
  }
}

PyMethodDef plain_definition{
    "perseus_plain_allreduce",
    reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_plain_allreduce)),
    METH_FASTCALL, nullptr};

py::object make_plain_allreduce(py::object torch, py::object cuda,
                                std::vector<PlainAllreduce::Form> forms) {
  const py::capsule state(new PlainAllreduce(std::move(torch), std::move(cuda), std::move(forms)),
                          [](void* allreduce) { delete static_cast<PlainAllreduce*>(allreduce); });
  return owned(PyCFunction_New(&plain_definition, state.ptr()));
}

}  // namespace

void define_plain_allreduce(py::module_& module) {
  module.def("plain_allreduce", make_plain_allreduce);
}

}  // namespace perseus
