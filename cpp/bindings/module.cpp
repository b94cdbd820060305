// perseus._core. Its Python signatures are in perseus/_core.pyi.

#include <linux/memfd.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "bindings/batching_hook.h"
#include "bindings/python_gpu.h"
#include "bindings/python_transport.h"
#include "bindings/rank.h"

namespace py = pybind11;

namespace perseus {
namespace {

using Address = uintptr_t;
using Shape = std::vector<int64_t>;
using Place = std::optional<std::pair<int, std::vector<uintptr_t>>>;

std::optional<GpuPlace> gpu_of(Place place) {
  if (!place) return std::nullopt;
  return GpuPlace{place->first, std::move(place->second)};
}

std::byte* pointer(Address address) { return reinterpret_cast<std::byte*>(address); }

Request request_for(Kind kind, std::string name, std::string type_name = {}, Shape shape = {}) {
  Request request;
  request.kind = kind;
  request.name = std::move(name);
  request.type_name = std::move(type_name);
  request.shape = std::move(shape);
  return request;
}

// What allreduces with the same arguments share, so that Python converts it once.
Request make_reduction(std::string type_name, DType type, ReduceOp op, bool average,
                       double prescale, double postscale, Compress compress,
                       double compression_scale, bool check_finite, bool is_gradient) {
  Request request = request_for(Kind::Allreduce, {}, std::move(type_name));
  request.type = type;
  request.op = op;
  request.average = average;
  request.prescale = prescale;
  request.postscale = postscale;
  request.compress = compress;
  request.compression_scale = compression_scale;
  request.check_finite = check_finite;
  request.is_gradient = is_gradient;
  return request;
}

auto allreduce(Rank& rank, Request request, std::string name, Shape shape, Address in, Address out,
               size_t count, Place place, py::object owners, bool wait) {
  request.gpu = gpu_of(std::move(place));
  request.name = std::move(name);
  request.shape = std::move(shape);
  request.segments = {{pointer(in), pointer(out), count}};
  return rank.submit(std::move(request), std::move(owners), wait);
}

auto allreduce_bucket(Rank& rank, Request request, std::string name,
                      const std::vector<Address>& addresses, const std::vector<size_t>& counts,
                      Place place, py::object owners) {
  request.gpu = gpu_of(std::move(place));
  request.name = std::move(name);
  request.shape = {0};
  for (size_t i = 0; i < addresses.size(); ++i) {
    request.segments.push_back({pointer(addresses[i]), pointer(addresses[i]), counts.at(i)});
    request.shape[0] += static_cast<int64_t>(counts[i]);
  }
  return rank.submit(std::move(request), std::move(owners), false);
}

auto broadcast(Rank& rank, std::string name, std::string type_name, Shape shape, Address data,
               size_t bytes, int root, Place place, py::object owners, bool wait) {
  Request request =
      request_for(Kind::Broadcast, std::move(name), std::move(type_name), std::move(shape));
  request.segments = {{nullptr, pointer(data), bytes}};
  request.root = root;
  request.gpu = gpu_of(std::move(place));
  return rank.submit(std::move(request), std::move(owners), wait);
}

auto allgather(Rank& rank, std::string name, std::string type_name, Shape shape, Address data,
               size_t row_bytes, bool ragged, Place place, py::object owners, bool wait) {
  Request request =
      request_for(Kind::Allgather, std::move(name), std::move(type_name), std::move(shape));
  request.segments = {{pointer(data)}};
  request.row_bytes = row_bytes;
  request.ragged = ragged;
  request.gpu = gpu_of(std::move(place));
  // Borrowed, as a request may be destroyed without the GIL. The handle keeps it alive.
  request.allocate = [output = py::handle(owners)](const std::vector<uint64_t>& rows) {
    return call_python([&] { return pointer(output.attr("allocate")(rows).cast<Address>()); });
  };
  return rank.submit(std::move(request), std::move(owners), wait);
}

void barrier(Rank& rank) { rank.submit(request_for(Kind::Barrier, {}), py::none(), true); }

void refuse(Rank& rank, Kind kind, std::string name, std::string reason) {
  Request request = request_for(kind, std::move(name));
  request.refusal = std::move(reason);
  rank.engine().submit(std::move(request));
}

// The indices of the segments whose input, or output, was not finite.
std::vector<size_t> not_finite(const Handle& handle, bool Segment::* is_finite) {
  std::vector<size_t> indices;
  const auto& segments = handle.request().segments;
  for (size_t i = 0; handle.is_finished() && i < segments.size(); ++i) {
    if (!(segments[i].*is_finite)) indices.push_back(i);
  }
  return indices;
}

std::shared_ptr<Rank> start(const Topology& topology, Options options, int memory_fd, int wake_fd,
                            std::vector<std::pair<int, int>> links,
                            const std::vector<py::object>& adapters, py::object gpu_setup) {
  options.gpu = gpu_options_from(gpu_setup);
  Wiring wiring{std::make_shared<Mapping>(memory_fd, Layout(topology, options).shared_bytes),
                wake_fd,
                std::move(links),
                {}};
  for (const py::object& adapter : adapters) {
    wiring.transports.push_back(std::make_shared<PythonTransport>(adapter));
  }
  return std::make_shared<Rank>(topology, options, std::move(wiring), std::move(gpu_setup));
}

long checked(long result) {
  if (result >= 0) return result;
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

void translate_errors(std::exception_ptr error) {
  const auto raise = [](const char* type, const std::exception& cause) {
    // A name, or a transport's message, need not be valid UTF-8.
    const auto text = py::bytes(cause.what()).attr("decode")("utf-8", "replace");
    PyErr_SetObject(py::module_::import("perseus.errors").attr(type).ptr(), text.ptr());
  };
  try {
    std::rethrow_exception(error);
  } catch (const ShutdownError& cause) {
    raise("ShutdownError", cause);
  } catch (const JobError& cause) {
    raise("HorovodInternalError", cause);
  } catch (const MismatchError& cause) {
    raise("MismatchError", cause);
  }
}

void define_enums(py::module_& module) {
  py::enum_<DType>(module, "DType")
      .value("float16", DType::Float16)
      .value("bfloat16", DType::BFloat16)
      .value("float32", DType::Float32)
      .value("float64", DType::Float64)
      .value("bool", DType::Bool)
      .value("int8", DType::Int8)
      .value("uint8", DType::UInt8)
      .value("int16", DType::Int16)
      .value("uint16", DType::UInt16)
      .value("int32", DType::Int32)
      .value("uint32", DType::UInt32)
      .value("int64", DType::Int64)
      .value("uint64", DType::UInt64);
  py::enum_<ReduceOp>(module, "ReduceOp")
      .value("SUM", ReduceOp::Sum)
      .value("MIN", ReduceOp::Min)
      .value("MAX", ReduceOp::Max)
      .value("PRODUCT", ReduceOp::Product);
  py::enum_<Compress>(module, "Compress")
      .value("NOWHERE", Compress::Nowhere)
      .value("BETWEEN_HOSTS", Compress::BetweenHosts)
      .value("EVERYWHERE", Compress::Everywhere)
      .value("OUTSIDE_SHARED_MEMORY", Compress::OutsideSharedMemory);
  py::enum_<Kind>(module, "Kind")
      .value("ALLREDUCE", Kind::Allreduce)
      .value("ALLGATHER", Kind::Allgather)
      .value("BROADCAST", Kind::Broadcast)
      .value("BARRIER", Kind::Barrier);
}

void define_setup(py::module_& module) {
  using py::arg;
  py::class_<Topology>(module, "Topology")
      .def(py::init<int, std::vector<int>, std::vector<std::string>>());
  py::class_<Options>(module, "Options")
      .def(py::init([](int lanes, bool two_level, double timeout_seconds, int cores) {
             Options options;
             options.lanes = lanes;
             options.two_level = two_level;
             options.timeout = from_seconds(timeout_seconds);
             options.cores = cores;
             return options;
           }),
           arg("lanes"), arg("two_level"), arg("timeout_seconds"), arg("cores"));
  module.def("transport_bytes", [](const Topology& topology, const Options& options) {
    return Layout(topology, options).transport_bytes;
  });
  // Python has neither call if it was built against an old C library, as conda's is.
  module.def("new_memory_fd",
             [] { return checked(syscall(SYS_memfd_create, "perseus", MFD_CLOEXEC)); });
  module.def("new_wake_fd", [] { return checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)); });
  module.def("kernel_name", kernel_name);
  module.def("start", start);
}

void define_operations(py::module_& module) {
  using py::arg;
  module.def("batching_hook", batching_hook);
  py::class_<Request>(module, "Reduction")
      .def(py::init(&make_reduction), arg("type_name"), arg("type"), arg("op"), arg("average"),
           arg("prescale"), arg("postscale"), arg("compress"), arg("compression_scale"),
           arg("check_finite"), arg("is_gradient"));
  py::class_<Handle>(module, "Handle")
      .def("is_finished", &Handle::is_finished)
      .def("is_done", &Handle::is_done)
      .def("is_withdrawn", &Handle::is_withdrawn)
      .def("wait", &Handle::wait, arg("can_give_way") = false, arg("patience_seconds") = -1.0)
      .def("inputs_not_finite",
           [](const Handle& handle) { return not_finite(handle, &Segment::in_is_finite); })
      .def("outputs_not_finite",
           [](const Handle& handle) { return not_finite(handle, &Segment::out_is_finite); });
  py::class_<Rank, std::shared_ptr<Rank>>(module, "Engine")
      .def("allreduce", allreduce)
      .def("allreduce_bucket", allreduce_bucket)
      .def("broadcast", broadcast)
      .def("allgather", allgather)
      .def("claim_gpu", [](Rank& rank, int device) { rank.engine().claim_gpu(device); })
      .def("barrier", barrier)
      .def("refuse", refuse)
      .def("is_broken", &Rank::is_broken)
      .def("shutdown", &Rank::shutdown);
}

}  // namespace
}  // namespace perseus

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator(perseus::translate_errors);
  perseus::define_enums(module);
  perseus::define_operations(module);
  perseus::define_setup(module);
  perseus::define_gpu(module);
}
