#include "collectives/host_group.h"

namespace perseus {
namespace {

// Up to this many bytes from all ranks together, reading them all beats a second wait.
constexpr size_t kSmallMessage = 64 << 10;
// From here on a payload is in no cache, and the time goes to memory, not between the cores.
constexpr size_t kLargeMessage = 8 << 20;

}  // namespace

HostGroup::HostGroup(SharedSlots slots) : slots_(slots), sources_(slots.ranks()) {}

void HostGroup::allreduce(const Payload& payload, const Reduction& reduction) {
  const size_t step = slots_.slot_bytes() / size_of(reduction.type);
  const int ranks = slots_.ranks();
  const size_t bytes = payload.count() * size_of(reduction.type);
  const bool small = bytes * ranks <= kSmallMessage;
  const bool large = bytes >= kLargeMessage;
  const bool direct = !small && payload.can_stand_in_for_packed(Codec::exact(reduction).pack);
  // Two ranks swap as many bytes either way, and whole chunks are longer runs of memory.
  const bool whole = small || (large && ranks == 2);
  bypasses_caches_ = large;
  for (size_t first = 0; first < payload.count(); first += step) {
    const Range chunk = payload.window(first, step);
    backoff_.reduce(reduction, first, [&](const Codec& codec) {
      if (codec.may_overflow) return reduce_in_slices(payload, chunk, codec);
      if (whole) {
        reduce_whole(payload, chunk, codec, direct);
      } else if (direct) {
        reduce_directly(payload, chunk, codec);
      } else {
        reduce_in_slices(payload, chunk, codec);
      }
      return true;
    });
  }
}

// Every rank reduces everything, after one wait. Each time that a set of slots is used, the ranks
// move on by one slot, and so write to cache lines which they have read last.
void HostGroup::reduce_whole(const Payload& payload, Range chunk, const Codec& codec, bool direct) {
  const int me = slots_.rank();
  const int ranks = slots_.ranks();
  const int shift = static_cast<int>(slots_.flips() / 2 % ranks);
  payload.pack(chunk, codec.pack, slots_.outgoing((me + shift) % ranks));
  slots_.flip();
  for (int rank = 0; rank < ranks; ++rank) sources_[rank] = slots_.incoming((rank + shift) % ranks);
  payload.unpack(chunk, codec.reduce, sources_.data(), ranks, direct ? me : -1,
                 {nullptr, bypasses_caches_});
}

// Each rank reduces a slice and publishes the result, which all ranks then collect.
bool HostGroup::reduce_in_slices(const Payload& payload, Range chunk, const Codec& codec) {
  const int me = slots_.rank();
  const int ranks = slots_.ranks();
  payload.pack(chunk, codec.pack, slots_.outgoing(me));
  slots_.flip();
  const Range own = slice_of(chunk.count, ranks, me);
  const size_t offset = own.first * codec.wire_size();
  const bool finite =
      combine(codec.reduce, incoming_at(offset), ranks, results_of(me) + offset, own.count);
  if (!slots_.meet(finite || !codec.may_overflow)) return false;
  for (int owner = 0; owner < ranks; ++owner) collect(payload, chunk, codec, owner);
  return true;
}

// The same, and ranks may mix the two, but an owner's slice goes from tensor to tensor.
void HostGroup::reduce_directly(const Payload& payload, Range chunk, const Codec& codec) {
  const int me = slots_.rank();
  const int ranks = slots_.ranks();
  const size_t width = codec.wire_size();
  const Range own = slice_of(chunk.count, ranks, me);
  const size_t end = own.first + own.count;
  payload.pack({chunk.first, own.first}, codec.pack, slots_.outgoing(me));
  payload.pack({chunk.first + end, chunk.count - end}, codec.pack,
               slots_.outgoing(me) + end * width);
  slots_.flip();
  payload.unpack({chunk.first + own.first, own.count}, codec.reduce, incoming_at(own.first * width),
                 ranks, me, {results_of(me) + own.first * width, bypasses_caches_});
  slots_.meet();
  for (int owner = 0; owner < ranks; ++owner) {
    if (owner != me) collect(payload, chunk, codec, owner);
  }
}

void HostGroup::collect(const Payload& payload, Range chunk, const Codec& codec, int owner) {
  const Range slice = slice_of(chunk.count, slots_.ranks(), owner);
  const std::byte* results = results_of(owner) + slice.first * codec.wire_size();
  payload.unpack({chunk.first + slice.first, slice.count}, codec.unpack, &results, 1, -1,
                 {nullptr, bypasses_caches_});
}

// Over a neighbour's contribution: those cache lines have just moved to the owner's core, and the
// neighbour's reading takes them back to where they are written next.
std::byte* HostGroup::results_of(int owner) const {
  return slots_.incoming((owner + 1) % slots_.ranks());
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
