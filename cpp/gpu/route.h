#pragma once

#include "collectives/lane.h"
#include "gpu/device.h"
#include "gpu/options.h"

namespace perseus {

// All ranks call this together. Loads `api` if the route may need it.
Route agree_on_route(Lane& lane, const Topology& topology, const Device& device,
                     const GpuOptions& options, std::optional<nccl::Api>& api);

}  // namespace perseus
