#include "gpu/driver.h"

namespace perseus::cuda {
namespace {

Library open_driver() {
  try {
    return Library("libcuda.so.1");
  } catch (const GpuError& error) {
    throw GpuError(std::string("the NVIDIA driver cannot be loaded (") + error.what() +
                   "). A container needs to be started with access to the GPUs");
  }
}

std::string cuda_in_words(int version) {
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

void throw_error(const char* symbol, int result) {
  const char* text = nullptr;
  Driver().get_error_string.unchecked(result, &text);
  throw GpuError(std::string(symbol) + " gave CUDA error " + std::to_string(result) + " (" +
                 (text ? text : "unknown") + ")");
}

Driver::Driver() {
  const Library library = open_driver();
  library.find(get_version.symbol, get_version.unchecked);
  if (get_version.unchecked(&version) != kSuccess) {
    throw GpuError(library.path() + " is no working NVIDIA driver");
  }
  if (version < kOldestDriver) {
    throw GpuError("the NVIDIA driver supports " + cuda_in_words(version) + ", and Perseus needs " +
                   cuda_in_words(kOldestDriver) + ": install driver 520 or newer");
  }
#define PERSEUS_FIND(member, ...) library.find(member.symbol, member.unchecked);
  PERSEUS_DRIVER_CALLS(PERSEUS_FIND)
#undef PERSEUS_FIND
}

}  // namespace perseus::cuda
