#pragma once

#include <map>
#include <string_view>

#include "gpu/device.h"
#include "gpu/wire.h"

namespace perseus {

// The text of kernels.ptx.
extern "C" const char perseus_ptx[];

// The kernels of kernels.cu, all loaded at once: loading one later could wait for a collective.
class KernelModule {
 public:
  explicit KernelModule(Device& device);

  // Between tensors of `type` and a buffer of `wire`, in the direction that `launch` says.
  void convert(kernels::Launch launch, unsigned tiles, DType type, const Wire& wire, Scale scale,
               cuda::Stream stream) const;

  // From FP32 to 16 bits. `count` is a multiple of kRunAlignment.
  void narrow(const std::byte* from, std::byte* to, size_t count, DType type, double scale,
              cuda::Stream stream) const;

  // Closes the gate of `launch` if one of the buffer's first `count` elements is not finite.
  void scan(kernels::Launch launch, size_t count, DType type, cuda::Stream stream) const;

  // Between the buffer and `launch.wire`.
  void encode(kernels::Launch launch, int bits, cuda::Stream stream) const;
  void decode(kernels::Launch launch, int bits, cuda::Stream stream) const;

 private:
  void run(const std::string& name, kernels::Launch& launch, size_t tiles, cuda::Stream) const;

  Device& device_;
  std::shared_ptr<CUmod_st> module_;
  std::map<std::string_view, cuda::Function> functions_;
};

}  // namespace perseus
