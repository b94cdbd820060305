#include "kernels/blocks.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

namespace perseus {
namespace {

using Singles = std::vector<float>;
using Wire = std::vector<std::byte>;

// Buffers are exactly as long as they must be, so AddressSanitizer sees an overrun.
Wire encoded(const BlockFormat& format, const Singles& values, block::Noise noise) {
  Wire wire(format.bytes_for(values.size()));
  const auto is_finite = [](float value) { return std::isfinite(value); };
  EXPECT_EQ(format.encode(DType::Float32, reinterpret_cast<const std::byte*>(values.data()),
                          values.size(), {}, noise, wire.data()),
            std::all_of(values.begin(), values.end(), is_finite));
  return wire;
}

Singles decoded(const BlockFormat& format, std::vector<const std::byte*> sources, size_t count,
                Scale scale = {}) {
  Singles values(count);
  const bool is_finite = format.decode(sources.data(), sources.size(), 0, scale, DType::Float32,
                                       reinterpret_cast<std::byte*>(values.data()), count);
  const auto is_good = [](float value) { return std::isfinite(value); };
  EXPECT_EQ(is_finite, std::all_of(values.begin(), values.end(), is_good));
  return values;
}

// Each block has a size of its own, from subnormal to the largest, and some have odd values.
Singles drawn(size_t count, std::mt19937& generator) {
  constexpr float kOdd[] = {0.0f, -0.0f, INFINITY, -INFINITY, NAN, 3.4028235e38f, -1e-45f};
  Singles values;
  for (int exponent = 0; values.size() < count;) {
    if (values.size() % block::kValues == 0) exponent = static_cast<int>(generator() % 275) - 150;
    const float usual = std::ldexp(std::normal_distribution<float>()(generator), exponent);
    values.push_back(generator() % 100 == 0 ? kOdd[generator() % std::size(kOdd)] : usual);
  }
  return values;
}

bool are_same(const Singles& a, const Singles& b) {
  return std::equal(a.begin(), a.end(), b.begin(), [](float x, float y) {
    return std::memcmp(&x, &y, sizeof x) == 0 || (std::isnan(x) && std::isnan(y));
  });
}

class Blocks : public testing::TestWithParam<int> {
 protected:
  const int bits = GetParam();
  const double step = bits == 16 ? 0x1p-11 : 1.01 / ((1 << (bits - 1)) - 1);  // of the peak
  std::mt19937 generator{static_cast<unsigned>(bits)};
};

INSTANTIATE_TEST_SUITE_P(, Blocks, testing::Values(16, 8, 4));

TEST_P(Blocks, AValueIsOffByLessThanAStepOfItsBlock) {
  const Singles values = drawn(20'011, generator);
  const BlockFormat format(bits);
  const Singles found = decoded(format, {encoded(format, values, 7).data()}, values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    double peak = 0x1p-119;
    for (size_t k = i - i % 32; k < std::min(values.size(), i - i % 32 + 32); ++k) {
      if (std::isfinite(values[k])) peak = std::max<double>(peak, std::abs(values[k]));
    }
    ASSERT_EQ(std::isfinite(found[i]), std::isfinite(values[i])) << i;
    if (!std::isfinite(values[i])) continue;
    const double cut = std::abs(values[i]) > 3.38e38 ? 0.004 : 0;
    ASSERT_LE(std::abs(double{found[i]} - values[i]), values[i] ? (step + cut) * peak : 0) << i;
  }
}

TEST_P(Blocks, AllKernelsGiveTheSameBits) {
  const BlockFormat portable(bits, block_kernels().front());
  for (const BlockKernel& kernel : block_kernels()) {
    const BlockFormat format(bits, kernel);
    for (size_t count : {1, 31, 32, 33, 1024, 1025, 30'000}) {
      SCOPED_TRACE(testing::Message() << kernel.name << ", " << count);
      const Singles first = drawn(count, generator), second = drawn(count, generator);
      Wire a = encoded(format, first, 1);
      const Wire b = encoded(format, second, ~0ull);
      EXPECT_TRUE(a == encoded(portable, first, 1) && b == encoded(portable, second, ~0ull));
      const std::vector<const std::byte*> both{a.data(), b.data()};
      const Singles sum = decoded(portable, both, count);
      EXPECT_TRUE(
          are_same(decoded(format, both, count, {5, 3}), decoded(portable, both, count, {5, 3})));
      format.recode(both.data(), 2, 0, 9, a.data(), count);
      EXPECT_TRUE(are_same(decoded(portable, {a.data()}, count),
                           decoded(portable, {encoded(portable, sum, 9).data()}, count)));
    }
  }
}

class RandomRounding : public Blocks {};
INSTANTIATE_TEST_SUITE_P(, RandomRounding, testing::Values(8, 4));

TEST_P(RandomRounding, TheMeanOfManyIsTheValue) {
  constexpr size_t kBlocks = 40'000;
  Singles one(32), many;
  for (size_t i = 0; i < 32; ++i) one[i] = std::pow(-0.8f, i);
  while (many.size() < 32 * kBlocks) many.insert(many.end(), one.begin(), one.end());
  const BlockFormat format(bits);
  const Singles found = decoded(format, {encoded(format, many, 0).data()}, many.size());
  std::vector<double> means(32);
  for (size_t i = 0; i < found.size(); ++i) means[i % 32] += double{found[i]} / kBlocks;
  for (size_t i = 0; i < 32; ++i) EXPECT_NEAR(means[i], one[i], 4 * step / 2 / std::sqrt(kBlocks));
}

TEST(BlockKernels, TheProcessorsWidestIsChosen) {
#if defined(__x86_64__)
  const char* const avx2 = __builtin_cpu_supports("avx2") ? "avx2" : "portable";
  EXPECT_STREQ(block_kernels().back().name, __builtin_cpu_supports("avx512dq") ? "avx512" : avx2);
#else
  EXPECT_STREQ(block_kernels().back().name, "portable");
#endif
}

}  // namespace
}  // namespace perseus
