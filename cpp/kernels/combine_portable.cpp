#include <algorithm>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include "kernels/float16.h"
#include "kernels/variants.h"

namespace perseus {
namespace {

__extension__ using Int128 = __int128;
__extension__ using UInt128 = unsigned __int128;

// Short loops over a block that stays in L1, each simple enough for the compiler to vectorise.
constexpr size_t kBlock = 256;

struct Call {
  const Recipe& recipe;
  const std::byte* const* sources;
  int source_count;
  std::byte* out;
  size_t first;
  size_t count;
};

template <typename T, typename Acc>
Acc load(const std::byte* base, size_t index) {
  // A byte other than 0 and 1 must not be read as a bool.
  std::conditional_t<std::is_same_v<T, bool>, uint8_t, T> value;
  std::memcpy(&value, base + index * sizeof value, sizeof value);
  return static_cast<Acc>(static_cast<T>(value));
}

// Arithmetic on integers is done unsigned, where overflow wraps.
template <typename Acc>
using Wrapping =
    std::conditional_t<std::is_floating_point_v<Acc>, Acc,
                       std::conditional_t<sizeof(Acc) <= 4, uint32_t,
                                          std::conditional_t<sizeof(Acc) == 8, uint64_t, UInt128>>>;

template <typename From, typename Acc>
void fold(ReduceOp op, Acc* block, const std::byte* source, size_t at, size_t count) {
  const auto each = [&](auto merge) {
    for (size_t i = 0; i < count; ++i) {
      block[i] = static_cast<Acc>(merge(block[i], load<From, Acc>(source, at + i)));
    }
  };
  using W = Wrapping<Acc>;
  switch (op) {
    case ReduceOp::Sum:
      return each([](Acc a, Acc b) { return static_cast<W>(a) + static_cast<W>(b); });
    case ReduceOp::Product:
      return each([](Acc a, Acc b) { return static_cast<W>(a) * static_cast<W>(b); });
    case ReduceOp::Min:
      return each([](Acc a, Acc b) { return b < a || b != b ? b : a; });
    case ReduceOp::Max:
      return each([](Acc a, Acc b) { return b > a || b != b ? b : a; });
  }
}

template <typename Acc>
void apply(Scale scale, Acc* block, size_t count) {
  if (scale.is_identity()) return;
  if constexpr (std::is_floating_point_v<Acc>) {
    scale = simplified(scale);
    for (size_t i = 0; i < count; ++i) block[i] *= static_cast<Acc>(scale.factor);
    if (scale.divisor == 1) return;
    for (size_t i = 0; i < count; ++i) block[i] /= static_cast<Acc>(scale.divisor);
  } else if constexpr (std::is_same_v<Acc, Int128>) {
    for (size_t i = 0; i < count; ++i) {
      if (scale.factor == 1) {
        block[i] /= static_cast<int64_t>(scale.divisor);
      } else {
        const double scaled = static_cast<double>(block[i]) * scale.factor / scale.divisor;
        block[i] = static_cast<Acc>(std::clamp(scaled, -0x1p126, 0x1p126));
      }
    }
  }
}

template <typename From, typename Acc, typename To>
bool run(const Call& call) {
  Acc block[kBlock];
  unsigned not_finite = 0;
  for (size_t at = call.first; at < call.count; at += kBlock) {
    const size_t count = std::min(kBlock, call.count - at);
    for (size_t i = 0; i < count; ++i) block[i] = load<From, Acc>(call.sources[0], at + i);
    for (int source = 1; source < call.source_count; ++source) {
      fold<From>(call.recipe.op, block, call.sources[source], at, count);
    }
    apply(call.recipe.scale, block, count);
    std::byte* const out = call.out + at * sizeof(To);
    for (size_t i = 0; i < count; ++i) {
      const auto value = static_cast<To>(block[i]);
      std::memcpy(out + i * sizeof value, &value, sizeof value);
      if constexpr (std::is_floating_point_v<Acc>) {
        not_finite |= !(std::abs(static_cast<Acc>(value)) <= std::numeric_limits<Acc>::max());
      }
    }
  }
  return !not_finite;
}

template <typename Visit>
bool with_float_type(DType type, Visit visit) {
  switch (type) {
    case DType::Float16:
      return visit(Float16{});
    case DType::BFloat16:
      return visit(BFloat16{});
    case DType::Float32:
      return visit(float{});
    default:
      throw std::logic_error("no kernel for this pair of types");
  }
}

template <typename T>
bool run_integer(const Call& call) {
  const Recipe& recipe = call.recipe;
  if (recipe.from != recipe.to) {
    return recipe.to == DType::Int128 ? run<T, Int128, Int128>(call) : run<Int128, Int128, T>(call);
  }
  const bool wide = !recipe.scale.is_identity() || std::is_same_v<T, bool>;
  using Narrow = std::conditional_t<std::is_same_v<T, bool>, Int128, T>;
  return wide ? run<T, Int128, T>(call) : run<T, Narrow, T>(call);
}

}  // namespace

bool combine_portable(const Recipe& recipe, const std::byte* const* sources, int source_count,
                      std::byte* out, size_t first, size_t count) {
  const Call call{recipe, sources, source_count, out, first, count};
  switch (recipe.from == DType::Int128 ? recipe.to : recipe.from) {
    case DType::Float64:
      return run<double, double, double>(call);
    case DType::Bool:
      return run_integer<bool>(call);
    case DType::Int8:
      return run_integer<int8_t>(call);
    case DType::UInt8:
      return run_integer<uint8_t>(call);
    case DType::Int16:
      return run_integer<int16_t>(call);
    case DType::UInt16:
      return run_integer<uint16_t>(call);
    case DType::Int32:
      return run_integer<int32_t>(call);
    case DType::UInt32:
      return run_integer<uint32_t>(call);
    case DType::Int64:
      return run_integer<int64_t>(call);
    case DType::UInt64:
      return run_integer<uint64_t>(call);
    case DType::Int128:
      return run_integer<Int128>(call);
    default:
      return with_float_type(recipe.from, [&](auto from) {
        return with_float_type(
            recipe.to, [&](auto to) { return run<decltype(from), float, decltype(to)>(call); });
      });
  }
}

}  // namespace perseus
