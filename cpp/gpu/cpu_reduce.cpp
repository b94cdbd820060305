#include "gpu/cpu_reduce.h"

#include "support/hash.h"
#include "support/napper.h"

namespace perseus {
namespace {

constexpr size_t kChunks = 3;

// Copy engines leave the GPU's cores to the model, but each copy is a call of its own.
constexpr size_t kMostCopies = 8;

}  // namespace

CpuReduce::CpuReduce(Device& device, const KernelModule& module, const Health& health,
                     size_t chunk_bytes)
    : device_(device),
      health_(health),
      chunk_bytes_(chunk_bytes),
      down_(device.new_stream()),
      up_(device.new_stream()) {
  for (size_t i = 0; i < kChunks; ++i) {
    chunks_.push_back({device.allocate_pinned(chunk_bytes), Packer(device, module)});
  }
}

// The host waits for the caller's stream, so that what is queued on ours always comes to an end.
void CpuReduce::run(Lane& lane, const Collective& collective, const std::vector<Mark>& ready) {
  const Device::Scope scope(device_);
  try {
    for (const Mark& mark : ready) await(mark);
    if (collective.kind == Kind::Allreduce) allreduce(lane, collective);
    if (collective.kind == Kind::Broadcast) broadcast(lane, collective);
    if (collective.kind == Kind::Allgather) allgather(lane, collective);
    if (collective.kind == Kind::Alltoall) alltoall(lane, collective);
    if (collective.kind == Kind::ReduceScatter) reduce_scatter(lane, collective);
  } catch (...) {
    device_.drain(down_.get());
    device_.drain(up_.get());
    throw;
  }
}

void CpuReduce::allreduce(Lane& lane, const Collective& collective) {
  const DType type = collective.reduction.type;
  const auto pieces = cut_into_pieces(collective.payload, chunk_bytes_ / size_of(type));
  const auto reduce = [&](size_t index, Chunk& chunk) {
    const auto& parts = pieces[index].parts;
    std::vector<Segment> copies;
    for (const Piece::Part& part : parts) {
      std::byte* const copy = chunk.memory.get() + part.offset * size_of(type);
      copies.push_back({copy, copy, part.count, part.segment->noise_at(part.first)});
    }
    Payload payload(collective.payload.checks_finite());
    for (Segment& copy : copies) payload.add(copy);
    Reduction reduction = collective.reduction;
    reduction.identity = Hash(reduction.identity).add(index).value();
    lane.allreduce(payload, reduction, collective.compress);
    for (size_t i = 0; i < parts.size(); ++i) {
      parts[i].segment->in_is_finite &= copies[i].in_is_finite;
      parts[i].segment->out_is_finite &= copies[i].out_is_finite;
    }
  };
  pipeline(
      pieces.size(), !collective.payload.outputs_overlap(size_of(type)),
      [&](size_t index, Chunk& chunk) { transfer(pieces[index], type, chunk, true); }, reduce,
      [&](size_t index, Chunk& chunk) { transfer(pieces[index], type, chunk, false); });
}

void CpuReduce::broadcast(Lane& lane, const Collective& collective) {
  const auto pieces = cut_into_pieces(collective.payload, chunk_bytes_);
  const bool is_root = lane.topology().rank() == collective.root;
  pipeline(
      pieces.size(), true,
      [&](size_t index, Chunk& chunk) {
        if (is_root) transfer(pieces[index], DType::UInt8, chunk, true);
      },
      [&](size_t index, Chunk& chunk) {
        std::vector<Segment> blocks(lane.topology().size());
        blocks[collective.root] = {nullptr, chunk.memory.get(), pieces[index].count};
        lane.share(std::move(blocks));
      },
      [&](size_t index, Chunk& chunk) {
        if (!is_root) transfer(pieces[index], DType::UInt8, chunk, false);
      });
}

void CpuReduce::pipeline(size_t count, bool fetch_ahead, const Stage& fetch, const Stage& work,
                         const Stage& deliver) {
  for (size_t index = 0, next = 0; index < count; ++index) {
    for (; next < count && next <= index + fetch_ahead; ++next) {
      Chunk& chunk = chunks_[next % kChunks];
      await(chunk.delivered);
      fetch(next, chunk);
      chunk.fetched = device_.mark(down_.get());
    }
    Chunk& chunk = chunks_[index % kChunks];
    await(chunk.fetched);
    work(index, chunk);
    deliver(index, chunk);
    chunk.delivered = device_.mark(up_.get());
    if (!fetch_ahead || index + 1 == count) await(chunk.delivered);
  }
}

void CpuReduce::transfer(const Piece& piece, DType type, Chunk& chunk, bool down) {
  const cuda::Stream stream = (down ? down_ : up_).get();
  if (piece.parts.size() > kMostCopies) {
    chunk.packer.retire_all();  // the host has waited for the chunk's last transfer
    chunk.packer.load(piece, type, {}, false, stream);
    return down ? chunk.packer.pack(chunk.memory.get(), {}, {}, stream)
                : chunk.packer.unpack(chunk.memory.get(), {}, {}, stream);
  }
  const size_t width = size_of(type);
  for (const auto& [segment, first, count, offset] : piece.parts) {
    std::byte* const copy = chunk.memory.get() + offset * width;
    const std::byte* const tensor = down && segment->in ? segment->in : segment->out;
    const cuda::Address address = cuda::address_of(tensor + first * width);
    down ? device_.driver.download(copy, address, count * width, stream)
         : device_.driver.upload(address, copy, count * width, stream);
  }
}

void CpuReduce::await(const Mark& mark) const {
  for (Napper napper; mark && !device_.has_passed(mark); napper.nap()) health_.check();
}

}  // namespace perseus
