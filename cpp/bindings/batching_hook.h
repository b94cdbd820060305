#pragma once

#include <pybind11/pybind11.h>

namespace perseus {

// A function of one argument that appends it to `items`, and calls `on_due()` if there are then at
// least `due[0]`. First it adds what each of `probes` returns to `samples`. It bypasses pybind11's
// dispatch: autograd calls it once for every parameter, with cold caches.
pybind11::object batching_hook(pybind11::list items, pybind11::list due, pybind11::object on_due,
                               pybind11::list probes, pybind11::set samples);

}  // namespace perseus
