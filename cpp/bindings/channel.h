#pragma once

#include <pybind11/pybind11.h>

#include "bindings/python_gpu.h"
#include "bindings/rank.h"

namespace perseus {

// Submits to one process set, or collects the members of a group for it.
struct Channel {
  std::shared_ptr<Rank> rank;
  uint32_t set;

  bool collects = false;
  std::vector<Request> members = {};
  pybind11::list owners_of_members = pybind11::list();
  Duration limit = Duration::max();  // see WaitOptions

  std::unique_ptr<Handle> submit(Request&& request, Place place, pybind11::object owners,
                                 bool wait) {
    request.set = set;
    request.gpu = gpu_of(std::move(place));
    if (!collects) return rank->submit(std::move(request), std::move(owners), wait, limit);
    members.push_back(std::move(request));
    owners_of_members.append(owners);
    return nullptr;
  }
};

// What Python submits requests through, and the handles that it gets back.
void define_channel(pybind11::module_& module);

}  // namespace perseus
