#pragma once

#include <vector>

#include "engine/operation.h"

namespace perseus {

// Runs fused operations on host memory.
void execute(const Topology& topology, Lane& lane, const std::vector<OperationPtr>& operations);

}  // namespace perseus
