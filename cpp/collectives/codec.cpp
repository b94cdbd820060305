#include "collectives/codec.h"

namespace perseus {

Codec Codec::exact(const Reduction& r) {
  return {{r.type, r.type, {r.prescale}}, {r.type, r.type, r.postscale, r.op}, {r.type, r.type}};
}

Codec Codec::compressed(const Reduction& r) {
  if (r.block_bits()) return safe(r);
  const DType wire = r.compression->wire;
  const double scale = r.compression->scale;
  return {{r.type, wire, {r.prescale * scale}},
          {wire, wire},
          {wire, r.type, {r.postscale.factor, r.postscale.divisor * scale}},
          true};
}

Codec Codec::safe(const Reduction& r) {
  Codec codec = exact(r);
  if (r.block_bits()) codec.blocks.emplace(r.block_bits());
  return codec;
}

void Codec::encode(const Payload& payload, Range range, int member, std::byte* buffer) const {
  if (!blocks) return payload.pack(range, pack, buffer);
  payload.for_each(range, [&](Segment& segment, Range part, size_t at) {
    const Segment own = stretch_of(segment, part.first, part.count, size_of(pack.from));
    const bool finite = blocks->encode(pack.from, own.in, own.count, pack.scale,
                                       block::in_turn(own.noise, member), buffer + bytes_for(at));
    if (!finite && payload.checks_finite()) {
      segment.in_is_finite &= all_finite(pack.from, own.in, own.count);  // or it was the scale
    }
  });
}

bool Codec::fold(const Payload& payload, Range range, const std::byte** sources, int members,
                 std::byte* buffer) const {
  if (!blocks) return combine(reduce, sources, members, buffer, range.count) || !may_overflow;
  payload.for_each(range, [&](Segment& segment, Range part, size_t at) {
    const block::Noise noise = block::in_turn(segment.noise_at(part.first), members);
    blocks->recode(sources, members, bytes_for(at), noise, buffer + bytes_for(at), part.count);
  });
  return true;
}

void Codec::decode(const Payload& payload, Range range, const std::byte* buffer) const {
  blocks ? fold_into_outputs(payload, range, &buffer, 1) : payload.unpack(range, unpack, buffer);
}

void Codec::fold_into_outputs(const Payload& payload, Range range, const std::byte** sources,
                              int members) const {
  if (!blocks) return payload.unpack(range, reduce, sources, members, -1);
  payload.for_each(range, [&](Segment& segment, Range part, size_t at) {
    const bool finite = blocks->decode(sources, members, bytes_for(at), reduce.scale, reduce.to,
                                       segment.out + part.first * size_of(reduce.to), part.count);
    if (payload.checks_finite()) segment.out_is_finite &= finite;
  });
}

}  // namespace perseus
