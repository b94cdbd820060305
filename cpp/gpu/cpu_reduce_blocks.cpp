#include "gpu/cpu_reduce.h"

// The collectives of CpuReduce that have a block for each rank.

namespace perseus {

std::vector<Segment> CpuReduce::Stretches::in(const Chunk& chunk,
                                              const std::vector<Segment>& blocks, size_t index,
                                              size_t first_place) const {
  std::vector<Segment> copies;
  for (const Segment& block : blocks) {
    std::byte* const copy = chunk.memory.get() + (first_place + copies.size()) * step * width;
    const Segment stretch = on_gpu(block, index);
    copies.push_back({copy, copy, stretch.count, stretch.noise});
  }
  return copies;
}

void CpuReduce::download(const Segment& copy, const Segment& stretch, size_t width) {
  if (copy.count == 0) return;
  device_.driver.download(copy.out, cuda::address_of(stretch.in), copy.count * width, down_.get());
}

void CpuReduce::upload(const Segment& copy, const Segment& stretch, size_t width) {
  if (copy.count == 0) return;
  device_.driver.upload(cuda::address_of(stretch.out), copy.out, copy.count * width, up_.get());
}

void CpuReduce::allgather(Lane& lane, const Collective& collective) {
  const std::vector<Segment>& blocks = collective.blocks;
  const int me = lane.topology().rank();
  const Segment own{collective.own, nullptr, blocks[me].count};
  const Stretches cut{chunk_bytes_ / blocks.size(), 1};
  pipeline(
      cut.chunks_for(longest_of(blocks)), true,
      [&](size_t index, Chunk& chunk) {
        download(cut.in(chunk, blocks, index)[me], cut.on_gpu(own, index));
      },
      [&](size_t index, Chunk& chunk) { lane.share(cut.in(chunk, blocks, index)); },
      [&](size_t index, Chunk& chunk) {
        const auto copies = cut.in(chunk, blocks, index);
        for (size_t rank = 0; rank < blocks.size(); ++rank)
          upload(copies[rank], cut.on_gpu(blocks[rank], index));
      });
}

void CpuReduce::alltoall(Lane& lane, const Collective& collective) {
  const std::vector<Segment>& sends = collective.sends;
  const std::vector<Segment>& blocks = collective.blocks;
  const size_t ranks = blocks.size();
  const Stretches cut{chunk_bytes_ / (2 * ranks), 1};
  pipeline(
      cut.chunks_for(collective.longest_send), true,
      [&](size_t index, Chunk& chunk) {
        const auto copies = cut.in(chunk, sends, index);
        for (size_t rank = 0; rank < ranks; ++rank)
          download(copies[rank], cut.on_gpu(sends[rank], index));
      },
      [&](size_t index, Chunk& chunk) {
        lane.alltoall(cut.in(chunk, sends, index), cut.in(chunk, blocks, index, ranks),
                      std::min(cut.step, collective.longest_send - index * cut.step));
      },
      [&](size_t index, Chunk& chunk) {
        const auto copies = cut.in(chunk, blocks, index, ranks);
        for (size_t rank = 0; rank < ranks; ++rank)
          upload(copies[rank], cut.on_gpu(blocks[rank], index));
      });
}

void CpuReduce::reduce_scatter(Lane& lane, const Collective& collective) {
  const std::vector<Segment>& blocks = collective.blocks;
  const int me = lane.topology().rank();
  const size_t width = size_of(collective.reduction.type);
  const Stretches cut{chunk_bytes_ / width / blocks.size() / block::kValues * block::kValues,
                      width};
  pipeline(
      cut.chunks_for(longest_of(blocks)), true,
      [&](size_t index, Chunk& chunk) {
        const auto copies = cut.in(chunk, blocks, index);
        for (size_t rank = 0; rank < blocks.size(); ++rank) {
          download(copies[rank], cut.on_gpu(blocks[rank], index), width);
        }
      },
      [&](size_t index, Chunk& chunk) {
        lane.reduce_scatter(cut.in(chunk, blocks, index), collective.reduction);
      },
      [&](size_t index, Chunk& chunk) {
        upload(cut.in(chunk, blocks, index)[me], cut.on_gpu(blocks[me], index), width);
      });
}

}  // namespace perseus
