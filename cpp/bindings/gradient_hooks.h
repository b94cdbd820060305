#pragma once

#include <pybind11/pybind11.h>

namespace perseus {

// Autograd calls these once for every parameter, with cold caches, so they bypass pybind11's
// dispatch.

// A function of one argument that appends it to `items`, and calls `on_due()` if there are then at
// least `due[0]`. First it adds what each of `probes` returns to `samples`.
pybind11::object batching_hook(pybind11::list items, pybind11::list due, pybind11::object on_due,
                               pybind11::list probes, pybind11::set samples);

// A function of one argument that takes `key` out of `free`. If it was not there, the function
// calls `callback(key, argument)`. It returns None, which autograd takes for an unchanged gradient.
pybind11::object gated_hook(pybind11::set free, pybind11::object key, pybind11::object callback);

}  // namespace perseus
