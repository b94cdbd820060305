#pragma once

#include <pybind11/pybind11.h>

namespace perseus {

// The whole job's blocking allreduce of a contiguous host tensor, with no option but its op. A
// small one takes less time than Python's checks and pybind11's dispatch would, so this reads the
// tensor itself. Whatever is unusual or wrong it leaves to the long way, which has the errors.
void define_plain_allreduce(pybind11::module_& module);

}  // namespace perseus
