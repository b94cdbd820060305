#include "collectives/host_group.h"

namespace perseus {
namespace {

// Up to this many bytes from all ranks together, reading them all beats a second wait.
constexpr size_t kSmallMessage = 64 << 10;

}  // namespace

HostGroup::HostGroup(SharedSlots slots) : slots_(slots), sources_(slots.ranks()) {}

void HostGroup::allreduce(const Payload& payload, const Reduction& reduction,
                          const Bridge* bridge) {
  const DType widest = bridge ? partial_type(reduction.type, reduction.postscale) : reduction.type;
  const size_t step = slots_.slot_bytes() / size_of(widest);
  const int ranks = slots_.ranks();
  for (size_t first = 0; first < payload.count(); first += step) {
    const Range chunk = payload.window(first, step);
    backoff_.reduce(reduction, first, [&](const Codec& codec) {
      // Two ranks move the same bytes either way.
      const bool whole = ranks <= 2 || chunk.count * codec.wire_size() * ranks <= kSmallMessage;
      if (bridge || codec.lossy || !whole) return reduce_in_slices(payload, chunk, codec, bridge);
      reduce_whole(payload, chunk, codec);
      return true;
    });
  }
}

// Every rank reduces everything, after one wait.
void HostGroup::reduce_whole(const Payload& payload, Range chunk, const Codec& codec) {
  payload.pack(chunk, codec.pack, slots_.outgoing(slots_.rank()));
  slots_.flip();
  const std::byte** const sources = incoming_at(0);
  // Reading its own slot back would take the lines from the cores that are reading them.
  if (const std::byte* own = payload.already_packed(chunk, codec.pack)) {
    sources[slots_.rank()] = own;
  }
  payload.unpack(chunk, codec.reduce, sources, slots_.ranks());
}

// Each owner reduces a slice and publishes the result, which all ranks then collect.
bool HostGroup::reduce_in_slices(const Payload& payload, Range chunk, const Codec& codec,
                                 const Bridge* bridge) {
  const int owners = bridge ? bridge->carriers : slots_.ranks();
  payload.pack(chunk, codec.pack, slots_.outgoing(slots_.rank()));
  slots_.flip();
  const Range own = slice_of(chunk.count, owners, slots_.rank());
  const bool finite = own.count == 0 || reduce_own_slice(own, chunk.first, codec, bridge);
  if (!slots_.flip(finite || !codec.lossy)) return false;
  payload.unpack(chunk, codec.unpack, slots_.incoming(0));
  return true;
}

// The results of all owners are laid end to end in the first outgoing slot.
bool HostGroup::reduce_own_slice(Range slice, size_t chunk, const Codec& codec,
                                 const Bridge* bridge) {
  const size_t offset = slice.first * codec.wire_size();
  const std::byte** const sources = incoming_at(offset);
  std::byte* const result = slots_.outgoing(0) + offset;
  const Recipe& reduce = codec.reduce;
  if (!bridge) return combine(reduce, sources, slots_.ranks(), result, slice.count);

  const DType type = partial_type(reduce.from, reduce.scale);
  partial_.resize(std::max(partial_.size(), slice.count * size_of(type)));
  combine({reduce.from, type, {}, reduce.op}, sources, slots_.ranks(), partial_.data(),
          slice.count);
  Segment partial{partial_.data(), partial_.data(), slice.count};
  bridge->reduce(partial, type, chunk, codec.lossy);
  return convert({type, reduce.to, reduce.scale}, partial_.data(), result, slice.count);
}

const std::byte** HostGroup::incoming_at(size_t offset) {
  for (int rank = 0; rank < slots_.ranks(); ++rank) sources_[rank] = slots_.incoming(rank) + offset;
  return sources_.data();
}

void HostGroup::share(const std::vector<Payload>& blocks) {
  if (slots_.ranks() == 1) return;
  size_t longest = 0;
  size_t senders = 0;
  for (const Payload& block : blocks) {
    longest = std::max(longest, block.count());
    senders += block.count() > 0;
  }
  if (senders == 0) return;
  // Every rank reads all that is sent, so a phase is kept to a slot's worth to bound its memory.
  const size_t step = std::max<size_t>(slots_.slot_bytes() / senders, 1);
  const int me = slots_.rank();
  for (size_t first = 0; first < longest; first += step) {
    size_t offset = 0;
    for (int rank = 0; rank < me; ++rank) offset += blocks[rank].window(first, step).count;
    blocks[me].read(blocks[me].window(first, step), slots_.outgoing(0) + offset);
    slots_.flip();
    const std::byte* next = slots_.incoming(0);
    for (int rank = 0; rank < slots_.ranks(); ++rank) {
      const Range piece = blocks[rank].window(first, step);
      if (rank != me) blocks[rank].write(piece, next);
      next += piece.count;
    }
  }
}

}  // namespace perseus
