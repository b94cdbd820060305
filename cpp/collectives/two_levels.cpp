#include "collectives/two_levels.h"

namespace perseus {

namespace {

// Rather than send shorter messages, fewer carriers take a chunk.
constexpr size_t kShortestMessage = 32 << 10;

}  // namespace

TwoLevels::TwoLevels(SharedSlots& slots, Pipeline* network, const Topology& topology,
                     size_t capacity)
    : slots_(slots),
      network_(network),
      hosts_(topology.host_count()),
      carriers_(topology.smallest_host_size()),
      piece_bytes_(Pipeline::piece_bytes(capacity, hosts_)),
      sources_(slots.ranks()) {}

void TwoLevels::allreduce(const Payload& payload, const Reduction& reduction,
                          std::optional<Compression> between_hosts) {
  const size_t widest = size_of(partial_type(reduction.type, reduction.postscale));
  const size_t step =
      Pipeline::step_for(reduction, between_hosts.has_value(), hosts_,
                         std::min(slots_.slot_bytes(), carriers_ * piece_bytes_) / widest);
  const auto begin_with = [&](size_t k, const Codec& codec) {
    Chunk& chunk = chunks_[k % Pipeline::kDepth];
    chunk.range = payload.window(k * step, step);
    chunk.codec = codec;
    const size_t bytes = chunk.range.count * widest;
    const size_t needed = (bytes + piece_bytes_ - 1) / piece_bytes_;
    chunk.owners =
        static_cast<int>(std::clamp<size_t>(bytes / hosts_ / kShortestMessage, needed, carriers_));
    chunk.first_owner = static_cast<int>((reduction.identity + k) % carriers_);
    Reduction hop{partial_type(codec.reduce.from, codec.reduce.scale), reduction.op};
    hop.compression = between_hosts;
    if (codec.may_overflow) hop.compression->scale = 1;  // packing has scaled it
    hop.identity = reduction.identity;
    begin(k, payload, hop);
  };
  Pipeline::in_stages(
      (payload.count() + step - 1) / step,
      [&](size_t k) { begin_with(k, backoff_.first_codec(reduction, {reduction.identity, k})); },
      [&](size_t k) { advance(k); },
      [&](size_t k) {
        if (end(k, payload)) return;
        backoff_.note_overflow({reduction.identity, k});
        begin_with(k, Codec::exact(reduction));
        advance(k);
        end(k, payload);
      });
}

void TwoLevels::begin(size_t k, const Payload& payload, Reduction hop) {
  Chunk& chunk = chunks_[k % Pipeline::kDepth];
  payload.pack(chunk.range, chunk.codec.pack, slots_.outgoing(slots_.rank()));
  slots_.flip();
  chunk.own = slice_of_carrier(chunk, slots_.rank());
  if (chunk.own.count == 0) return;

  for (int rank = 0; rank < slots_.ranks(); ++rank) {
    sources_[rank] = slots_.incoming(rank) + chunk.own.first * chunk.codec.wire_size();
  }
  chunk.type = hop.type;
  chunk.memory.resize(std::max(chunk.memory.size(), chunk.own.count * size_of(hop.type)));
  combine({chunk.codec.reduce.from, hop.type, {}, hop.op}, sources_.data(), slots_.ranks(),
          chunk.memory.data(), chunk.own.count);
  chunk.segments.clear();
  const auto add_segment = [&](size_t at, size_t count, block::Noise noise) {
    std::byte* const sums = chunk.memory.data() + at * size_of(hop.type);
    chunk.segments.push_back({sums, sums, count, noise});
  };
  if (hop.block_bits()) {  // each tensor keeps its own blocks
    payload.for_each({chunk.range.first + chunk.own.first, chunk.own.count},
                     [&](Segment& segment, Range part, size_t at) {
                       add_segment(at, part.count, segment.noise_at(part.first));
                     });
  } else {
    add_segment(0, chunk.own.count, 0);
  }
  chunk.partial = hop.block_bits() ? Payload().in_blocks() : Payload();
  for (Segment& segment : chunk.segments) chunk.partial.add(segment);
  network_->begin(k, chunk.partial, {0, chunk.own.count}, hop);
}

Range TwoLevels::slice_of_carrier(const Chunk& chunk, int carrier) const {
  const int place = (carrier - chunk.first_owner + carriers_) % carriers_;
  if (carrier >= carriers_ || place >= chunk.owners) return {};
  return slice_of(chunk.range.count, chunk.owners, place);
}

void TwoLevels::advance(size_t k) {
  if (chunks_[k % Pipeline::kDepth].own.count > 0) network_->advance(k);
}

// Returns false, on all hosts, if the sum does not fit the 16 bits in which it is to be shared.
bool TwoLevels::end(size_t k, const Payload& payload) {
  const Chunk& chunk = chunks_[k % Pipeline::kDepth];
  const Codec& codec = chunk.codec;
  bool finite = true;
  if (chunk.own.count > 0) {
    network_->end(k);
    finite = convert({chunk.type, codec.reduce.to, codec.reduce.scale}, chunk.memory.data(),
                     slots_.outgoing(slots_.rank()), chunk.own.count);
  }
  if (!slots_.flip(finite || !codec.may_overflow)) return false;
  for (int owner = 0; owner < carriers_; ++owner) {
    const Range slice = slice_of_carrier(chunk, owner);
    payload.unpack({chunk.range.first + slice.first, slice.count}, codec.unpack,
                   slots_.incoming(owner));
  }
  return true;
}

}  // namespace perseus
