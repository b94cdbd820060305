#pragma once

#include <pybind11/pybind11.h>

#include "transport/transport.h"

namespace perseus {

// The core's own, or else one that calls a Python adapter, as perseus/transport/base.py describes
// it. None gives null.
std::shared_ptr<Network> network_from(const pybind11::object& network);

void define_networks(pybind11::module_& module);

}  // namespace perseus
