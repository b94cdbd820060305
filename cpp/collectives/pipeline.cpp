#include "collectives/pipeline.h"

#include <cstring>
#include <stdexcept>

#include "support/bell.h"

namespace perseus {
namespace {

constexpr size_t kShortestPiece = 64 << 10;
constexpr size_t kShortSlice = 8 << 10;

// Slices are rounded up, by this much at most.
constexpr size_t kSliceSlack = kCacheLine * size_of(DType::Int128);

size_t region_bytes(size_t piece_bytes, int members) {
  return 2 * piece_bytes + members * kSliceSlack;
}

}  // namespace

size_t Pipeline::capacity_for(size_t piece_bytes, int members) {
  return kDepth * region_bytes(std::max(piece_bytes, kShortestPiece), members);
}

size_t Pipeline::piece_bytes(size_t capacity, int members) {
  if (capacity < capacity_for(0, members)) {
    throw std::invalid_argument("the transport's buffer is too small for this many ranks");
  }
  return (capacity / kDepth - members * kSliceSlack) / 2 / kSliceSlack * kSliceSlack;
}

size_t Pipeline::step_for(const Reduction& reduction, bool is_compressed, int members,
                          size_t usual) {
  if (!reduction.has_short_pieces) return usual;
  const size_t width = size_of(is_compressed ? DType::Float16 : reduction.type);
  return std::min(usual, std::max(kShortestPiece, members * kShortSlice) / width);
}

Pipeline::Pipeline(Party party)
    : party_(std::move(party)),
      piece_bytes_(piece_bytes(party_.capacity(), party_.size())),
      sources_(party_.size()) {
  for (size_t k = 0; k < kDepth; ++k) {
    flights_[k].region = k * region_bytes(piece_bytes_, party_.size());
  }
}

void Pipeline::allreduce(const Payload& payload, const Reduction& reduction) {
  const size_t step = step_for(reduction, reduction.compression.has_value(), party_.size(),
                               piece_bytes_ / size_of(reduction.type));
  in_stages((payload.count() + step - 1) / step,
            [&](size_t k) { begin(k, payload, payload.window(k * step, step), reduction); },
            [&](size_t k) { advance(k); }, [&](size_t k) { end(k); });
}

void Pipeline::begin(size_t k, const Payload& payload, Range piece, const Reduction& reduction) {
  Flight& flight = flights_[k % kDepth];
  flight.payload = &payload;
  flight.piece = piece;
  flight.reduction = reduction;
  flight.key = {reduction.identity, k};
  flight.codec = backoff_.first_codec(reduction, flight.key);
  send_own_values(flight);
}

void Pipeline::advance(size_t k) { share_own_slice(flights_[k % kDepth]); }

void Pipeline::end(size_t k) {
  Flight& flight = flights_[k % kDepth];
  if (take_result(flight)) return;
  backoff_.note_overflow(flight.key);
  flight.codec = Codec::exact(flight.reduction);
  send_own_values(flight);
  share_own_slice(flight);
  take_result(flight);
}

void Pipeline::send_own_values(Flight& flight) {
  const size_t width = flight.codec.wire_size();
  const size_t bytes = flight.piece.count * width;
  flight.method = method_for(flight.piece.count, width);
  flight.payload->pack(flight.piece, flight.codec.pack, party_.buffer() + flight.region);
  if (flight.method == Method::Relayed) return reduce_by_relays(flight);
  if (flight.method == Method::Whole) {
    flight.exchange = party_.disseminate([&](int place) { return flight.region + place * bytes; });
    return;
  }
  for (int member = 0; member < party_.size(); ++member) {
    const Range theirs = part_of(flight, member);
    party_.send(member, flight.region + theirs.first * width, theirs.count * width);
    party_.receive(member, inbox(flight, member), part_of(flight, party_.me()).count * width);
  }
  flight.exchange = party_.start();
}

Pipeline::Method Pipeline::method_for(size_t count, size_t width) const {
  const size_t members = party_.size(), room = 2 * piece_bytes_;
  if (members == 2) return Method::Whole;  // which then moves the same bytes
  if (party_.is_small(members * count * width) && members * count * width <= room)
    return Method::Whole;
  const size_t each = (count + members - 1) / members * width;
  return party_.prefers_relays(each) && 3 * members * each <= room ? Method::Relayed
                                                                   : Method::Sliced;
}

// Leaves the result where the piece was.
void Pipeline::reduce_by_relays(const Flight& flight) {
  const int members = party_.size();
  const size_t count = (flight.piece.count + members - 1) / members;
  const size_t each = count * flight.codec.wire_size(), results = flight.region + members * each;
  const auto block_at = [&](int place) {
    return party_.buffer() + flight.region + party_.member_at(place) * each;
  };
  party_.relay(flight.region, each);
  for (int place = 0; place < members; ++place) {
    sources_[party_.member_at(place)] = block_at(members - place);
  }
  combine(flight.codec.reduce, sources_.data(), members, party_.buffer() + results, count);
  party_.finish(party_.disseminate([&](int place) { return results + place * each; }));
  for (int place = 0; place < members; ++place) {
    std::memcpy(block_at(place), party_.buffer() + results + place * each, each);
  }
}

// Unlike in a ring, a value is rounded to the wire format twice, however many members there are.
void Pipeline::share_own_slice(Flight& flight) {
  if (flight.method != Method::Sliced) return;
  party_.finish(flight.exchange);
  const size_t width = flight.codec.wire_size();
  const Range own = part_of(flight, party_.me());
  fold(flight, own);
  for (int member = 0; member < party_.size(); ++member) {
    const Range theirs = part_of(flight, member);
    party_.send(member, flight.region + own.first * width, own.count * width);
    party_.receive(member, flight.region + theirs.first * width, theirs.count * width);
  }
  flight.exchange = party_.start();
}

// Returns false, and leaves the payload alone, if a lossy sum has overflowed.
bool Pipeline::take_result(Flight& flight) {
  party_.finish(flight.exchange);
  const Codec& codec = flight.codec;
  if (flight.method == Method::Whole && !codec.lossy) {
    flight.payload->unpack(flight.piece, codec.reduce, sources_of(flight, {0, flight.piece.count}),
                           party_.size(), -1);
    return true;
  }
  const std::byte* const result = party_.buffer() + flight.region;
  const bool accepted =
      flight.method == Method::Whole
          ? fold(flight, {0, flight.piece.count})
          : !codec.lossy || all_finite(codec.reduce.to, result, flight.piece.count);
  if (accepted) flight.payload->unpack(flight.piece, codec.unpack, result);
  return accepted;
}

// Reduces `part` of the piece with the inbox, in place and in the order of the members.
bool Pipeline::fold(const Flight& flight, Range part) {
  std::byte* const own = party_.buffer() + flight.region + part.first * flight.codec.wire_size();
  return combine(flight.codec.reduce, sources_of(flight, part), party_.size(), own, part.count);
}

const std::byte** Pipeline::sources_of(const Flight& flight, Range part) {
  const size_t own = flight.region + part.first * flight.codec.wire_size();
  for (int member = 0; member < party_.size(); ++member) {
    sources_[member] = party_.buffer() + (member == party_.me() ? own : inbox(flight, member));
  }
  return sources_.data();
}

// What that member reduces.
Range Pipeline::part_of(const Flight& flight, int member) const {
  const size_t count = flight.piece.count;
  return flight.method == Method::Whole ? Range{0, count} : slice_of(count, party_.size(), member);
}

size_t Pipeline::inbox(const Flight& flight, int member) const {
  const size_t bytes_each = part_of(flight, party_.me()).count * flight.codec.wire_size();
  if (flight.method == Method::Whole) return flight.region + party_.place_of(member) * bytes_each;
  return flight.region + piece_bytes_ + (member - (member > party_.me())) * bytes_each;
}

}  // namespace perseus
