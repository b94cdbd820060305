// NCCL's reductions.
#pragma once

#include <cstddef>

#include "tests/stand_in/nccl/official.h"

namespace stand_in {

// 0 for a type that is not modelled.
size_t size_of(ncclDataType_t type);

// One hop of a reduction, rounded to the type. The buffers need not be aligned.
void reduce_into(char* total, const char* part, size_t bytes, ncclDataType_t type, ncclRedOp_t op);

}  // namespace stand_in
