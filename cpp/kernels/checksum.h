#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace perseus {

// A 62-bit hash of the pieces' bytes, order and sizes, at the speed of memory. It is the same on
// every processor. It finds accidents, and is no defence against a forger.
uint64_t checksum(const std::vector<std::string_view>& pieces);

// The same without vector instructions.
uint64_t checksum_portable(const std::vector<std::string_view>& pieces);

}  // namespace perseus
