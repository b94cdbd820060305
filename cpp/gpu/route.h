#pragma once

#include "collectives/lane.h"
#include "gpu/device.h"
#include "gpu/options.h"

namespace perseus {

// All ranks of the lane call this together. Loads `api` if the route may need it.
GpuRoute agree_on_route(Lane& lane, const Device& device, int most_lanes, const GpuOptions& options,
                        std::optional<nccl::Api>& api);

}  // namespace perseus
