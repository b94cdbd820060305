#pragma once

#include "collectives/collective.h"
#include "gpu/block_exchange.h"
#include "gpu/packer.h"

namespace perseus {

// What the lanes of a circuit have in common.
struct LaneSetting {
  Device& device;
  const KernelModule& module;
  const Topology& topology;
  GpuRoute route;
  std::optional<nccl::Api> api;
  size_t buffer_bytes;
  size_t parts_in_flight;
  Mark& last_collective;  // of any circuit on the device, unless NCCL orders the launches
};

// A stream, a buffer and communicators. Its methods queue work, and do not wait for it.
class GpuLane {
 public:
  GpuLane(const LaneSetting& setting, int index);
  // Unless the rank is alone. It comes second, so that a lack of memory is reported as such.
  void connect(std::shared_ptr<Communicators> communicators) {
    communicators_ = std::move(communicators);
  }

  int index() const { return index_; }
  cuda::Stream stream() const { return stream_.get(); }
  Communicators* communicators() const { return communicators_.get(); }

  // NCCL connects and allocates at the first use of each algorithm. This makes that now.
  void warm_up();

  // The pieces refer to the collective, which must stay where it is.
  std::vector<Piece> cut(Collective& collective) const;

  bool has_room_for(const Piece& piece) const { return packer_.has_room_for(piece); }
  // `compress` is for a cast, and not for blocks. It is BetweenHosts only in two levels.
  void enqueue(const Collective& collective, const Piece& piece, Compress compress,
               const std::vector<Mark>& ready);
  // For each piece in turn, once the GPU is through with it. Returns false if it has overflowed.
  bool retire(const Piece& piece) { return piece.parts.empty() || packer_.retire(piece); }

 private:
  void allreduce(const Reduction& reduction, const Piece& piece, Compress compress);
  void allreduce_in_blocks(const Reduction& reduction, const Piece& piece);
  void allreduce_directly(const Reduction& reduction, const Piece::Part& part);
  void reduce_flat(const std::byte* in, std::byte* out, size_t count, const Wire& wire, int op);
  void reduce_in_two_levels(size_t count, const Wire& inside, const Wire& between, double scale,
                            ReduceOp op);
  void scatter_in_host(size_t shard, const Wire& wire, ReduceOp op);
  void gather_in_host(std::byte* buffer, size_t shard_bytes);
  void broadcast(const Piece& piece, int root);
  void allgather(const Collective& collective);
  void alltoall(const Collective& collective);
  bool can_scatter_directly(const Collective& collective) const;
  void reduce_scatter(const Collective& collective, const Piece& piece);
  void scatter_in_blocks(const Reduction& reduction, size_t shard);
  void scatter_flat(const std::byte* in, std::byte* out, size_t count, const Wire& wire, int op);
  void copy(std::byte* to, const std::byte* from, size_t bytes);

  bool is_in_blocks(const Reduction& reduction) const;
  size_t shares_for(const Reduction& reduction) const;
  bool scatters_in_two_levels(const Reduction& reduction) const;
  BlockExchange exchange_for(bool in_two_levels, const Reduction& reduction) const;

  template <typename Launch>
  void in_turn(Launch launch);

  const LaneSetting& setting_;
  const Topology& topology_;
  const int index_;
  OwnedStream stream_;
  Memory buffer_;
  Memory narrow_buffer_;  // in two levels, for 16-bit sums of what `buffer_` has in FP32
  Packer packer_;
  std::shared_ptr<Communicators> communicators_;  // last, so that NCCL lets go of the buffers first
};

}  // namespace perseus
