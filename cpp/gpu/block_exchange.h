#pragma once

#include "gpu/communicators.h"
#include "gpu/kernel_module.h"

namespace perseus {

// Sums part of a lane's FP32 buffer over a group, in a block format. NCCL only moves the bytes: its
// own sums would round at every hop, and know no scales. The arithmetic is that of the Pipeline.
// All of it is queued on one stream, and the host has nothing to wait for or to read.
class BlockExchange {
 public:
  // The elements that a buffer has room for, beside their blocks going out and coming in. Each
  // takes 4 bytes, and twice 2.5 at most: a slice of one block of 16 bits has 80 bytes.
  static size_t capacity_of(size_t buffer_bytes) {
    return buffer_bytes / 9 / block::kValues * block::kValues;
  }

  // `table` has the buffer, and the runs that are packed in it.
  BlockExchange(Device& device, const KernelModule& module, cuda::Stream stream,
                Communicators& communicators, Communicators::Group group, kernels::Launch table,
                size_t buffer_bytes, int bits);

  // From element `first` on, each member has a slice of `each` elements, which are whole blocks.
  // Afterwards this member's slice has its sum, or all slices have theirs.
  void reduce_scatter(size_t first, size_t each);
  void allreduce(size_t first, size_t each);

  // Member i gets the ith so many bytes of `out`. Nothing is written to this member's place in
  // `in`.
  static void swap(Communicators& communicators, Communicators::Group group, const std::byte* out,
                   std::byte* in, size_t bytes_each, cuda::Stream stream);

 private:
  size_t bytes_for(size_t count) const;
  kernels::Launch launch_for(size_t first, size_t each, int slices, std::byte* wire) const;
  void encode(kernels::Launch launch, int turn) const;
  void decode(kernels::Launch launch, int summed) const;
  void share(size_t bytes_each);

  Device& device_;
  const KernelModule& module_;
  const cuda::Stream stream_;
  Communicators& communicators_;
  const Communicators::Group group_;
  const Communicators::Seat seat_;
  const kernels::Launch table_;
  std::byte* const wire_;
  const int bits_;
};

}  // namespace perseus
