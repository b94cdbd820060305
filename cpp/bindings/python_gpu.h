#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "gpu/options.h"
#include "gpu/place.h"

namespace perseus {

// A GpuPlace as Python gives it, or None for host memory.
using Place = std::optional<std::pair<int, std::vector<uintptr_t>>>;

inline std::optional<GpuPlace> gpu_of(Place place) {
  if (!place) return std::nullopt;
  return GpuPlace{place->first, std::move(place->second)};
}

// Options whose callbacks are the methods of `setup`, a perseus.runtime.gpu.GpuSetup. It is
// borrowed, as options are copied and destroyed without the GIL.
GpuOptions gpu_options_from(pybind11::handle setup);

void define_gpu(pybind11::module_& module);

}  // namespace perseus
