// The loops of a BlockKernel, for vectors of any width. blocks_x86.cpp includes this once for each
// instruction set, after the types and the few operations that differ. They do what block_math.h
// does to one value.

// A memcpy would move it in halves, and stall.
typedef float Unaligned __attribute__((vector_size(sizeof(Floats)), aligned(1), may_alias));

constexpr size_t kWidth = sizeof(Floats) / sizeof(float);
constexpr size_t kVectors = block::kValues / kWidth;

VECTOR inline Ints magnitudes_of(Floats values) {
  return reinterpret_cast<Ints>(values) & static_cast<int>(block::kMagnitude);
}

VECTOR inline Ints larger(Ints a, Ints b) { return a > b ? a : b; }

template <int kBits>
VECTOR inline Ints levels_of(Floats values, unsigned scale, Words draws) {
  const Floats exact =
      values / block::as_float(scale << 16) * static_cast<float>(block::kLevels<kBits>);
  const Ints whole = to_ints(exact);
  const Floats rest = exact - to_floats(whole);
  const Floats threshold = to_floats(reinterpret_cast<Ints>(draws >> 8)) * 0x1p-24f;
  return whole - (rest > threshold) + (-rest > threshold);  // true is -1
}

template <int kBits>
VECTOR inline void put(std::byte* out, const Floats* values, unsigned scale, Words draws) {
  const auto step = static_cast<unsigned>(kWidth * block::kStride);
  for (unsigned v = 0; v < (kBits == 4 ? kVectors / 2 : kVectors); ++v) {
    if constexpr (kBits == 16) {
      store_halves(out + v * kWidth * 2, values[v] * block::factor_to_half(scale));
    } else {
      Ints levels = levels_of<kBits>(values[v], scale, draws + v * step);
      if constexpr (kBits == 4) {
        const unsigned high = v + kVectors / 2;
        levels = (levels & 15) + levels_of<kBits>(values[high], scale, draws + high * step) * 16;
      }
      store_bytes(out + v * kWidth, levels);
    }
  }
}

template <int kBits>
VECTOR inline Floats get(const std::byte* in, size_t v, float unit) {
  if constexpr (kBits == 16) {
    return load_halves(in + v * kWidth * 2) * unit;
  } else {
    Ints levels = load_bytes(in + v * kWidth % value_bytes(kBits));
    if (kBits == 4) levels = v < kVectors / 2 ? ((levels & 15) ^ 8) - 8 : levels >> 4;
    const Floats values = to_floats(levels) * unit;
    return reinterpret_cast<Floats>(reinterpret_cast<Ints>(values) |
                                    (levels < -block::kLevels<kBits>));  // all ones is a NaN
  }
}

template <int kBits>
VECTOR bool encode(const std::byte* in, size_t blocks, block::Noise noise, std::byte* out) {
  Words strides = {};
  for (unsigned i = 0; i < kWidth; ++i) strides[i] = i * block::kStride;
  bool finite = true;
  for (size_t b = 0; b < blocks; ++b, in += kVectors * sizeof(Floats), out += block_bytes(kBits)) {
    Floats values[kVectors];
    Ints peaks = {};
    for (size_t v = 0; v < kVectors; ++v) {
      values[v] = reinterpret_cast<const Unaligned*>(in)[v];
      peaks = larger(peaks, magnitudes_of(values[v]));
    }
    const unsigned peak = largest(peaks);
    if (peak > block::kLargest) {
      finite &= kPortableBlocks.of(kBits).encode(in, 1, noise + b, out);
      continue;
    }
    const unsigned scale = block::scale_for<kBits>(peak);
    put<kBits>(out, values, scale, strides + block::first_draw(noise + b));
    write_scale<kBits>(out, scale);
  }
  return finite;
}

template <int kBits>
VECTOR bool decode(const std::byte* const* sources, int source_count, size_t offset, Scale scale,
                   std::byte* out, size_t blocks) {
  const auto factor = static_cast<float>(scale.factor), divisor = static_cast<float>(scale.divisor);
  Ints peaks = {};
  for (size_t b = 0; b < blocks; ++b, offset += block_bytes(kBits)) {
    Floats totals[kVectors] = {};
    for (int source = 0; source < source_count; ++source) {
      const std::byte* const in = sources[source] + offset;
      const float unit = read_unit<kBits>(in);
      for (size_t v = 0; v < kVectors; ++v) totals[v] += get<kBits>(in, v, unit);
    }
    for (size_t v = 0; v < kVectors; ++v, out += sizeof(Floats)) {
      const Floats total = divisor == 1 ? totals[v] * factor : totals[v] * factor / divisor;
      peaks = larger(peaks, magnitudes_of(total));
      *reinterpret_cast<Unaligned*>(out) = total;
    }
  }
  return largest(peaks) < block::kInfinity;
}

constexpr BlockKernel kKernel{
    kName, {encode<16>, decode<16>}, {encode<8>, decode<8>}, {encode<4>, decode<4>}};
