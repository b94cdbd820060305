// perseus._core. Its Python signatures are in perseus/_core.pyi.

#include <linux/memfd.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "bindings/channel.h"
#include "bindings/forked_mpi.h"
#include "bindings/gradient_hooks.h"
#include "bindings/monitoring.h"
#include "bindings/networks.h"
#include "bindings/plain_allreduce.h"
#include "bindings/python_errors.h"
#include "bindings/python_gpu.h"
#include "bindings/python_stacks.h"
#include "bindings/rank.h"
#include "kernels/checksum.h"
#include "kernels/copies.h"
#include "kernels/orthonormalize.h"
#include "support/time_slice.h"

namespace py = pybind11;

namespace perseus {
namespace {

std::shared_ptr<Rank> start(const Topology& topology, Options options, int memory_fd, int wake_fd,
                            std::vector<std::pair<int, int>> sockets,
                            std::optional<TcpWiring> streams, const py::object& network,
                            py::object gpu_setup) {
  options.gpu = gpu_options_from(gpu_setup);
  options.callers_may_transfer = py::isinstance<Network>(network);  // see call_python()
  options.stacks = python_stacks();
  Wiring wiring{
      std::make_shared<Mapping>(memory_fd, 0, MemoryLayout(topology, options).shared_bytes),
      wake_fd,
      {std::move(sockets), std::move(streams)},
      network_from(network)};
  return std::make_shared<Rank>(topology, options, std::move(wiring), memory_fd,
                                std::move(gpu_setup));
}

// 0 means never.
void set_seconds(Options& options, double timeout, double stall_warning, double stall_limit) {
  options.timeout = from_seconds(timeout);
  options.stall_warning = stall_warning > 0 ? from_seconds(stall_warning) : Duration::max();
  options.stall_limit = stall_limit > 0 ? from_seconds(stall_limit) : Duration::max();
}

using Addresses = std::vector<uintptr_t>;

std::vector<PiecePair> pairs_at(const Addresses& first, const Addresses& second,
                                const std::vector<size_t>& sizes) {
  std::vector<PiecePair> pairs;
  for (size_t i = 0; i < sizes.size(); ++i) {
    pairs.push_back(
        {reinterpret_cast<char*>(first.at(i)), reinterpret_cast<char*>(second.at(i)), sizes[i]});
  }
  return pairs;
}

void swap_memory(const Addresses& first, const Addresses& second,
                 const std::vector<size_t>& sizes) {
  swap_pieces(pairs_at(first, second, sizes));
}

bool back_up(const Addresses& from, const Addresses& to, const std::vector<size_t>& sizes) {
  return back_up_pieces(pairs_at(from, to, sizes));
}

uint64_t checksum_at(const Addresses& addresses, const std::vector<size_t>& sizes) {
  if (addresses.size() != sizes.size()) {
    throw std::invalid_argument("checksum() needs as many sizes as addresses");
  }
  std::vector<std::string_view> pieces;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] && !addresses[i]) throw std::invalid_argument("checksum() got a null address");
    pieces.emplace_back(reinterpret_cast<const char*>(addresses[i]), sizes[i]);
  }
  return checksum(pieces);
}

long checked(long result) {
  if (result >= 0) return result;
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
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
      .value("EVERYWHERE", Compress::Everywhere);
  py::enum_<Kind>(module, "Kind")
      .value("ALLREDUCE", Kind::Allreduce)
      .value("ALLGATHER", Kind::Allgather)
      .value("BROADCAST", Kind::Broadcast)
      .value("BARRIER", Kind::Barrier)
      .value("ALLTOALL", Kind::Alltoall)
      .value("REDUCESCATTER", Kind::ReduceScatter);
  py::enum_<Adasum>(module, "Adasum")
      .value("NO", Adasum::No)
      .value("OF_RANKS", Adasum::OfRanks)
      .value("OF_HOSTS", Adasum::OfHosts);
}

void define_setup(py::module_& module) {
  using py::arg;
  py::class_<Topology>(module, "Topology")
      .def(py::init<int, std::vector<int>, std::vector<std::string>>())
      .def("show_as", &Topology::show_as);
  py::class_<Options>(module, "Options")
      .def(py::init<>())
      .def_readwrite("lanes", &Options::lanes)
      .def_readwrite("two_level", &Options::two_level)
      .def_readwrite("fusion_bytes", &Options::fusion_bytes)
      .def_readwrite("cores", &Options::cores)
      .def_readwrite("reports_stalls", &Options::reports_stalls)
      .def_readwrite("status_socket", &Options::status_socket)
      .def("set_seconds", set_seconds, arg("timeout"), arg("stall_warning"), arg("stall_limit"));
  // Python has neither call if it was built against an old C library, as conda's is.
  module.def("new_memory_fd",
             [] { return checked(syscall(SYS_memfd_create, "perseus", MFD_CLOEXEC)); });
  module.def("new_wake_fd", [] { return checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)); });
  module.def("kernel_name", kernel_name);
  module.def("orthonormalize", [](uintptr_t address, size_t vectors, size_t length) {
    orthonormalize(reinterpret_cast<double*>(address), vectors, length);
  });
  module.def("checksum", checksum_at, py::call_guard<py::gil_scoped_release>());
  module.def("swap_memory", swap_memory, py::call_guard<py::gil_scoped_release>());
  module.def("back_up", back_up, py::call_guard<py::gil_scoped_release>());
  module.def("hide_mpi_from_children", hide_mpi_from_children);
  module.def("set_time_slice", set_time_slice);
  module.def("start", start);
}

void define_engine(py::module_& module) {
  module.def("batching_hook", batching_hook);
  module.def("gated_hook", gated_hook);
  py::class_<Event>(module, "Event").def("order", &Event::order);
  py::class_<Rank, std::shared_ptr<Rank>>(module, "Engine")
      .def("claim_gpu", [](Rank& rank, int device) { rank.engine().gpu().mark({device, {}}); })
      .def("first_gpu", [](Rank& rank) { return rank.engine().gpu().home(); })
      .def("is_capturing",
           [](Rank& rank, int device, uintptr_t stream) {
             return rank.engine().gpu().is_capturing({device, {stream}});
           })
      .def("record", [](std::shared_ptr<Rank> rank, int device,
                        uintptr_t stream) { return Event(std::move(rank), {device, {stream}}); })
      .def("launch_digest", [](Rank& rank) { return rank.engine().program_order().digest; })
      .def("gpu_ticket_order", [](Rank& rank) { return rank.engine().gpu_ticket_order(); })
      .def("confirm", &Rank::confirm)
      .def("has_unheard_failure", &Rank::has_unheard_failure)
      .def("join", &Rank::join)
      .def("say_farewell", &Rank::say_farewell)
      .def("add_set", &Rank::add_set)
      .def("remove_set", &Rank::remove_set)
      .def("release_set", &Rank::release_set)
      .def(
          "timeline", [](Rank& rank) { return &rank.engine().timeline(); },
          py::return_value_policy::reference_internal)
      .def("ending", &Rank::ending)
      .def("leave_after_exception", &Rank::leave_after_exception)
      .def("fail", &Rank::fail)
      .def("fault", &Rank::fault)
      .def("shutdown", &Rank::shutdown);
}

}  // namespace
}  // namespace perseus

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator(perseus::translate_errors);
  perseus::define_enums(module);
  perseus::define_engine(module);
  perseus::define_channel(module);
  perseus::define_plain_allreduce(module);
  perseus::define_networks(module);
  perseus::define_setup(module);
  perseus::define_gpu(module);
  perseus::define_monitoring(module);
}
