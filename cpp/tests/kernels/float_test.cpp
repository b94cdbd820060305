#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <random>

#include "tests/kernels/call.h"

namespace perseus {
namespace {

using reference::decode;
using reference::encode;
using reference::round_to;
using Values = std::vector<double>;

// A double has over twice the digits of a float, so rounding each step gives the float's result.
Values expected_of(const Recipe& recipe, const std::vector<Bytes>& inputs) {
  const DType working = recipe.from == DType::Float64 ? DType::Float64 : DType::Float32;
  Values results = decode(recipe.from, inputs[0]);
  for (size_t source = 1; source < inputs.size(); ++source) {
    const Values next = decode(recipe.from, inputs[source]);
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = round_to(working, reference::merge(recipe.op, results[i], next[i]));
    }
  }
  for (double& value : results) {
    value = round_to(working, value * round_to(working, recipe.scale.factor));
    value = round_to(recipe.to, round_to(working, value / recipe.scale.divisor));
  }
  return results;
}

// Apart from NaN payloads, equal values of one sign are equal bits.
testing::AssertionResult both_variants_match(const Recipe& recipe, const std::vector<Bytes>& inputs,
                                             size_t misalignment = 0, bool in_place = false) {
  const Values expected = expected_of(recipe, inputs);
  const bool is_finite =
      std::all_of(expected.begin(), expected.end(), [](double x) { return std::isfinite(x); });
  for (Variant variant : kVariants) {
    const Combined combined = call(variant, recipe, inputs, misalignment, in_place);
    const Values actual = decode(recipe.to, combined.bytes);
    const auto [wanted, got] =
        std::mismatch(expected.begin(), expected.end(), actual.begin(), reference::same);
    if (wanted == expected.end() && combined.is_finite == is_finite) continue;
    auto failure = testing::AssertionFailure()
                   << (variant == Variant::Portable ? "portable" : kernel_name()) << ", "
                   << describe(recipe) << ", " << expected.size() << " elements: ";
    if (wanted == expected.end()) return failure << "the finite flag is wrong";
    return failure << "element " << got - actual.begin() << " is " << *got << ", not " << *wanted;
  }
  return testing::AssertionSuccess();
}

Bytes every_16_bit_pattern() {
  Bytes bytes(2 << 16);
  for (size_t bits = 0; bits < 1 << 16; ++bits) std::memcpy(&bytes[2 * bits], &bits, 2);
  return bytes;
}

Bytes random_floats(DType type, size_t count, bool with_specials, std::mt19937& random) {
  constexpr double kSpecials[] = {0.0, -0.0, INFINITY, -INFINITY, NAN, 65504, -65504, 0x1p-24};
  Values values(count);
  for (double& value : values) {
    value = std::ldexp(std::uniform_real_distribution(-1.0, 1.0)(random), random() % 10);
    if (with_specials && random() % 16 == 0) value = kSpecials[random() % std::size(kSpecials)];
  }
  return encode(type, values);
}

std::vector<Recipe> float_pairs() {
  std::vector<Recipe> recipes{{DType::Float64, DType::Float64}};
  for (DType from : kCastTypes) {
    for (DType to : kCastTypes) recipes.push_back({from, to});
  }
  return recipes;
}

TEST(Reference, KnowsPublishedBitPatterns) {
  const auto bits = [](DType type, double value) {
    uint32_t word = 0;
    reference::store(type, value, reinterpret_cast<std::byte*>(&word));
    return word;
  };
  EXPECT_EQ(bits(DType::Float16, 65504), 0x7bffu);
  EXPECT_EQ(bits(DType::Float16, 65520), 0x7c00u);
  EXPECT_EQ(bits(DType::Float16, -0x1p-24), 0x8001u);
  EXPECT_EQ(bits(DType::Float16, 1.0 / 3), 0x3555u);
  EXPECT_EQ(bits(DType::BFloat16, 3.14159), 0x4049u);
  EXPECT_EQ(bits(DType::Float32, 0.1), 0x3dcccccdu);
}

TEST(Floats, TheVectorKernelIsUsedWhereThereIsOne) {
#if defined(__x86_64__)
  EXPECT_STREQ(kernel_name(), __builtin_cpu_supports("avx2") ? "avx2" : "portable");
#else
  EXPECT_STREQ(kernel_name(), "portable");
#endif
}

TEST(Floats, Every16BitValueIsCastToEveryType) {
  for (DType from : {DType::Float16, DType::BFloat16}) {
    for (DType to : kCastTypes) {
      EXPECT_TRUE(both_variants_match({from, to}, {every_16_bit_pattern()}));
    }
  }
}

TEST(Floats, EveryTieAndItsNeighboursRoundToNearestEven) {
  for (DType to : {DType::Float16, DType::BFloat16}) {
    const Values all = decode(to, every_16_bit_pattern());
    Values probes;
    for (size_t i = 1; std::isfinite(all[i]); ++i) {
      const double above = std::isfinite(all[i + 1]) ? all[i + 1] : 2 * all[i] - all[i - 1];
      for (double exact_tie : {(all[i - 1] + all[i]) / 2, -(all[i] + above) / 2}) {
        const auto tie = static_cast<float>(exact_tie);
        probes.insert(probes.end(),
                      {std::nextafter(tie, -INFINITY), tie, std::nextafter(tie, INFINITY)});
      }
    }
    probes.resize(probes.size() + VectorKernel::kBlock);  // keeps the last probes out of the tail
    EXPECT_TRUE(both_variants_match({DType::Float32, to}, {encode(DType::Float32, probes)}));
  }
}

TEST(Floats, EveryOpScaleLengthAndAlignment) {
  constexpr Scale kScales[] = {{1, 1}, {0.1, 1}, {1, 3}, {1, 4}, {1024, 1}, {-2.5, 7}, {3, 8}};
  std::mt19937 random(1);
  for (Recipe recipe : float_pairs()) {
    for (ReduceOp op : kAllOps) {
      for (Scale scale : kScales) {
        for (size_t count : {0, 1, 31, 32, 33, 95, 257, 545}) {
          recipe.op = op;
          recipe.scale = scale;
          const bool with_specials = random() % 2;
          std::vector<Bytes> inputs(1 + random() % 5);
          for (Bytes& input : inputs) {
            input = random_floats(recipe.from, count, with_specials, random);
          }
          const bool in_place = size_of(recipe.from) == size_of(recipe.to) && random() % 2;
          ASSERT_TRUE(both_variants_match(recipe, inputs, random() % 32, in_place));
        }
      }
    }
  }
}

TEST(Floats, OneValueAtTheEdgeDecidesTheFiniteFlagWhereverItIs) {
  constexpr double kEdges[] = {65519.996, 65520,     -65520, 0x1.fefffep127, 0x1.ffp127, FLT_MAX,
                               INFINITY,  -INFINITY, NAN};
  for (const Recipe& recipe : float_pairs()) {
    for (double edge : kEdges) {
      for (size_t at = 0; at < 67; ++at) {
        Values values(67, 1);
        values[at] = edge;
        ASSERT_TRUE(both_variants_match(recipe, {encode(recipe.from, values)}));
      }
    }
  }
}

TEST(Floats, AllFiniteLooksAtEveryElement) {
  for (DType type : {DType::Float16, DType::BFloat16, DType::Float32, DType::Float64}) {
    const Bytes finite = encode(type, Values(4099, 65504));
    EXPECT_TRUE(all_finite(type, finite.data(), 4099));
    for (size_t at : {0, 511, 512, 1023, 1024, 2047, 2048, 4098}) {
      Bytes bytes = finite;
      reference::store(type, at % 2 ? NAN : -INFINITY, &bytes[at * size_of(type)]);
      EXPECT_FALSE(all_finite(type, bytes.data(), 4099)) << at;
      EXPECT_TRUE(all_finite(type, bytes.data(), at)) << at;
    }
  }
}

}  // namespace
}  // namespace perseus
