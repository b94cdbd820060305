#pragma once

#include <pybind11/pybind11.h>

#include "gpu/options.h"

namespace perseus {

// Options whose callbacks are the methods of `setup`, a perseus.job.gpu.GpuSetup. It is borrowed,
// as options are copied and destroyed without the GIL.
GpuOptions gpu_options_from(pybind11::handle setup);

void define_gpu(pybind11::module_& module);

}  // namespace perseus
