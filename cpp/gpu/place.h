#pragma once

#include <cstdint>
#include <memory>
#include <vector>

struct CUevent_st;

namespace perseus {

// Where a request's memory is, and the streams that may still be writing it.
struct GpuPlace {
  int device;
  std::vector<uintptr_t> streams;
};

// An event that has been recorded: a point in a stream.
using Mark = std::shared_ptr<CUevent_st>;

}  // namespace perseus
