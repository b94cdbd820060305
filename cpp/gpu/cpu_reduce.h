#pragma once

#include <functional>

#include "collectives/lane.h"
#include "gpu/packer.h"
#include "support/health.h"

namespace perseus {

// Collectives on GPU memory by way of the host's lanes. While the host works on one chunk in pinned
// memory, the next is on its way down from the GPU, and the last on its way up.
class CpuReduce {
 public:
  CpuReduce(Device& device, const KernelModule& module, const Topology& topology,
            const Health& health, size_t chunk_bytes);

  // When it returns or throws, the GPU has let go of the tensors.
  void run(Lane& lane, const Collective& collective, const std::vector<Mark>& ready);

 private:
  struct Chunk {
    Memory memory;
    Packer packer;
    Mark fetched = {};
    Mark delivered = {};
  };
  using Stage = std::function<void(size_t index, Chunk&)>;

  void allreduce(Lane& lane, const Collective& collective);
  void broadcast(Lane& lane, const Collective& collective);
  void allgather(Lane& lane, const Collective& collective);

  void pipeline(size_t count, bool fetch_ahead, const Stage& fetch, const Stage& work,
                const Stage& deliver);
  void transfer(const Piece& piece, DType type, Chunk& chunk, bool down);
  void await(const Mark& mark) const;

  Device& device_;
  const Topology& topology_;
  const Health& health_;
  const size_t chunk_bytes_;
  OwnedStream down_;
  OwnedStream up_;
  std::vector<Chunk> chunks_;
};

}  // namespace perseus
