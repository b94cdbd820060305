#include "kernels/checksum.h"

#include <gtest/gtest.h>

#include <set>
#include <string>

#include "tests/harness/dice.h"

namespace perseus {
namespace {

std::string random_bytes(size_t size) {
  Dice dice(size);
  std::string bytes(size, 0);
  for (char& byte : bytes) byte = static_cast<char>(dice.below(256));
  return bytes;
}

uint64_t checksum_of(const std::vector<float>& values) {
  return checksum({{reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}});
}

TEST(Checksum, IsTheSameOnEveryProcessorAndAtEveryAlignment) {
  EXPECT_EQ(checksum({random_bytes(5000), {}, random_bytes(3)}), 2947250766946362578u);
  for (size_t size = 0; size < 1100; ++size) {
    const std::string bytes = random_bytes(size), moved = std::string(size % 33, 'x') + bytes;
    const uint64_t sum = checksum({std::string_view(moved).substr(size % 33)});
    ASSERT_EQ(sum, checksum_portable({bytes})) << size;
    ASSERT_EQ(sum >> 62, 0u);
  }
}

TEST(Checksum, DiffersForEveryFlippedBit) {
  for (std::string bytes : {random_bytes(803), std::string(803, 0)}) {
    std::set<uint64_t> sums{checksum({bytes})};
    for (size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
      bytes[bit / 8] ^= static_cast<char>(1 << bit % 8);
      ASSERT_TRUE(sums.insert(checksum({bytes})).second) << bit;
      bytes[bit / 8] ^= static_cast<char>(1 << bit % 8);
    }
  }
}

TEST(Checksum, DiffersForNegatedScaledAndSwappedFloats) {
  std::vector<float> values(256);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i + 1);
  std::set<uint64_t> sums{checksum_of(values)};
  for (const float factor : {-1.0f, 2.0f, 0.5f, 1.0001f}) {
    std::vector<float> scaled = values;
    for (float& value : scaled) value *= factor;
    EXPECT_TRUE(sums.insert(checksum_of(scaled)).second) << factor;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      std::vector<float> swapped = values, negated = values;
      std::swap(swapped[i], swapped[j]);
      for (size_t at : {i, j}) negated[at] = -negated[at];
      ASSERT_TRUE(sums.insert(checksum_of(swapped)).second) << i << " " << j;
      ASSERT_TRUE(sums.insert(checksum_of(negated)).second) << i << " " << j;
    }
  }
}

TEST(Checksum, DependsOnTheOrderAndTheSizesOfThePieces) {
  const std::string zeros(600, 0);
  const std::string_view all = zeros;
  std::set<uint64_t> sums{checksum({}), checksum({"a", "b"}), checksum({"b", "a"})};
  for (size_t cut = 0; cut <= all.size(); ++cut) {
    sums.insert({checksum({all.substr(cut)}), checksum({all.substr(0, cut), all.substr(cut)})});
  }
  EXPECT_EQ(sums.size(), 3 + 2 * (all.size() + 1));
}

}  // namespace
}  // namespace perseus
