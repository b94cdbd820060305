#include "collectives/pipeline.h"

#include <cstring>
#include <stdexcept>

#include "support/bell.h"
#include "support/mapping.h"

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
  const Codec& codec = flight.codec;
  flight.method = method_for(flight);
  codec.encode(*flight.payload, flight.piece, party_.me(), party_.buffer() + flight.region);
  if (flight.method == Method::Relayed) return reduce_by_relays(flight);
  if (flight.method == Method::Whole) {
    const size_t bytes = codec.bytes_for(flight.piece.count);
    flight.exchange = party_.disseminate([&](int place) { return flight.region + place * bytes; });
    return;
  }
  const size_t own_bytes = codec.bytes_for(part_of(flight, party_.me()).count);
  for (int member = 0; member < party_.size(); ++member) {
    const Range theirs = part_of(flight, member);
    party_.send(member, flight.offset_of(theirs), codec.bytes_for(theirs.count));
    party_.receive(member, inbox(flight, member), own_bytes);
  }
  flight.exchange = party_.start();
}

// Among more than two, a sum in blocks is always encoded again, by one member. So its bits depend
// neither on the size of a piece, nor on the members having the same noise.
Pipeline::Method Pipeline::method_for(const Flight& flight) const {
  const size_t members = party_.size(), room = 2 * piece_bytes_;
  if (members == 2) return Method::Whole;  // which then moves the same bytes
  const size_t all = members * flight.codec.bytes_for(flight.piece.count);
  if (party_.is_small(all) && all <= room && !flight.codec.blocks) return Method::Whole;
  const size_t each = flight.codec.bytes_for(relayed_count(flight));
  return party_.prefers_relays(each) && 3 * members * each <= room ? Method::Relayed
                                                                   : Method::Sliced;
}

size_t Pipeline::relayed_count(const Flight& flight) const {
  return round_up((flight.piece.count + party_.size() - 1) / party_.size(), flight.codec.grain());
}

// Leaves the result where the piece was.
void Pipeline::reduce_by_relays(const Flight& flight) {
  const int members = party_.size();
  const size_t count = relayed_count(flight);
  const size_t each = flight.codec.bytes_for(count), results = flight.region + members * each;
  const auto block_at = [&](int place) {
    return party_.buffer() + flight.region + party_.member_at(place) * each;
  };
  party_.relay(flight.region, each);
  for (int place = 0; place < members; ++place) {
    sources_[party_.member_at(place)] = block_at(members - place);
  }
  const size_t first = std::min(party_.me() * count, flight.piece.count);
  const Range own{flight.piece.first + first, std::min(count, flight.piece.count - first)};
  flight.codec.fold(*flight.payload, own, sources_.data(), members, party_.buffer() + results);
  party_.finish(party_.disseminate([&](int place) { return results + place * each; }));
  for (int place = 0; place < members; ++place) {
    std::memcpy(block_at(place), party_.buffer() + results + place * each, each);
  }
}

// Unlike in a ring, a value is rounded to the wire format twice, however many members there are.
void Pipeline::share_own_slice(Flight& flight) {
  if (flight.method != Method::Sliced) return;
  party_.finish(flight.exchange);
  const Range own = part_of(flight, party_.me());
  fold(flight, own);
  for (int member = 0; member < party_.size(); ++member) {
    const Range theirs = part_of(flight, member);
    party_.send(member, flight.offset_of(own), flight.codec.bytes_for(own.count));
    party_.receive(member, flight.offset_of(theirs), flight.codec.bytes_for(theirs.count));
  }
  flight.exchange = party_.start();
}

// Returns false, and leaves the payload alone, if the sum has overflowed the wire format.
bool Pipeline::take_result(Flight& flight) {
  party_.finish(flight.exchange);
  const Codec& codec = flight.codec;
  const Range all{0, flight.piece.count};
  if (flight.method == Method::Whole && !codec.may_overflow) {
    codec.fold_into_outputs(*flight.payload, flight.piece, sources_of(flight, all), party_.size());
    return true;
  }
  const std::byte* const result = party_.buffer() + flight.region;
  const bool accepted = flight.method == Method::Whole
                            ? fold(flight, all)
                            : !codec.may_overflow || all_finite(codec.reduce.to, result, all.count);
  if (accepted) codec.decode(*flight.payload, flight.piece, result);
  return accepted;
}

// Reduces `part` of the piece with the inbox, in place and in the order of the members.
bool Pipeline::fold(const Flight& flight, Range part) {
  return flight.codec.fold(*flight.payload, {flight.piece.first + part.first, part.count},
                           sources_of(flight, part), party_.size(),
                           party_.buffer() + flight.offset_of(part));
}

const std::byte** Pipeline::sources_of(const Flight& flight, Range part) {
  for (int member = 0; member < party_.size(); ++member) {
    const size_t offset = member == party_.me() ? flight.offset_of(part) : inbox(flight, member);
    sources_[member] = party_.buffer() + offset;
  }
  return sources_.data();
}

// What that member reduces.
Range Pipeline::part_of(const Flight& flight, int member) const {
  const size_t count = flight.piece.count;
  return flight.method == Method::Whole ? Range{0, count} : slice_of(count, party_.size(), member);
}

size_t Pipeline::inbox(const Flight& flight, int member) const {
  const size_t bytes_each = flight.codec.bytes_for(part_of(flight, party_.me()).count);
  if (flight.method == Method::Whole) return flight.region + party_.place_of(member) * bytes_each;
  return flight.region + piece_bytes_ + (member - (member > party_.me())) * bytes_each;
}

}  // namespace perseus
