// NCCL's reductions.
#pragma once

#include <cstddef>

#include "tests/stand_in/nccl/official.h"

namespace stand_in {

// 0 for a type that is not modelled.
size_t size_of(ncclDataType_t type);

bool can_average(ncclDataType_t type);
// ncclAvg multiplies each input by 1/ranks, both rounded to the type, and then sums.
void scale_for_average(char* part, size_t bytes, ncclDataType_t type, int ranks);

// One hop of a reduction, rounded to the type. The buffers need not be aligned.
void reduce_into(char* total, const char* part, size_t bytes, ncclDataType_t type, ncclRedOp_t op);

}  // namespace stand_in
