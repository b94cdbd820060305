// The product's kernels, compiled for the host.
#pragma once

#include <cstdint>
#include <string_view>

#include "gpu/kernel_abi.h"
#include "tests/stand_in/driver/memory.h"

namespace stand_in {

using Kernel = void (*)(perseus::kernels::Launch);

// Null if there is none of that name.
Kernel find_kernel(std::string_view name);

// Runs the threads one after another, and the blocks in an order that `drawn` decides.
void run_kernel(Kernel kernel, const perseus::kernels::Launch& argument, unsigned blocks,
                unsigned threads, uint64_t drawn, Accessor& accessor);

}  // namespace stand_in
