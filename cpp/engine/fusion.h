#pragma once

#include <vector>

#include "engine/operation.h"

namespace perseus {

// Groups the operations of a batch that can travel as one, up to `limit` bytes a group. The result
// depends only on what ranks have agreed on, so it is the same on all of them.
std::vector<std::vector<OperationPtr>> fuse(std::vector<OperationPtr> batch, size_t limit);

}  // namespace perseus
