#include "bindings/python_gpu.h"

#include "bindings/call_python.h"

namespace py = pybind11;

namespace perseus {
namespace {

using Paths = std::vector<std::string>;

int usable_driver_version() {
  try {
    return cuda::Driver().version;
  } catch (const GpuError&) {
    return 0;
  }
}

int usable_nccl_version(std::string chosen, Paths paths) {
  try {
    const auto api = nccl::find({std::move(chosen), std::move(paths)});
    return api ? api->version : 0;
  } catch (const GpuError&) {
    return 0;
  }
}

}  // namespace

GpuOptions gpu_options_from(py::handle setup) {
  GpuOptions options;
  options.transport = static_cast<GpuTransport>(setup.attr("transport").cast<int>());
  options.two_level = setup.attr("two_level").cast<bool>();
  options.two_networks = setup.attr("two_networks").cast<bool>();
  options.sends_blocks = setup.attr("sends_blocks").cast<bool>();
  options.fits_lanes = setup.attr("fits_lanes").cast<bool>();
  options.prepare_nccl = [setup] {
    return call_python([&] {
      const auto [chosen, paths, order, free] =
          setup.attr("prepare_nccl")().cast<std::tuple<std::string, Paths, int, uint64_t>>();
      return NcclEnvironment{{chosen, paths}, static_cast<LaunchOrder>(order), free};
    });
  };
  options.before_connecting = [setup](bool orders_launches) {
    call_python([&] { setup.attr("before_connecting")(orders_launches); });
  };
  options.announce = [setup](const GpuRoute& route) {
    if (route.way != GpuRoute::kAlone) call_python([&] { setup.attr("announce")(route); });
  };
  return options;
}

void define_gpu(py::module_& module) {
  py::class_<GpuRoute>(module, "GpuRoute")
      .def_property_readonly("uses_nccl",
                             [](const GpuRoute& r) { return r.way == GpuRoute::kNccl; })
      .def_readonly("words", &GpuRoute::words)
      .def_readonly("two_level", &GpuRoute::two_level)
      .def_readonly("orders_launches", &GpuRoute::orders_launches)
      .def_readonly("two_networks", &GpuRoute::two_networks)
      .def_readonly("lanes", &GpuRoute::lanes)
      .def_readonly("is_short_of_shared_memory", &GpuRoute::is_short_of_shared_memory);
  module.def("usable_driver_version", usable_driver_version);
  module.def("usable_nccl_version", usable_nccl_version);
}

}  // namespace perseus
