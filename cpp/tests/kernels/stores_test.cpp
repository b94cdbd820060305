#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "tests/kernels/call.h"

namespace perseus {
namespace {

// The copy goes over the second source, as a slice's result does.
void expect_both_results(DType type, size_t count, size_t offset, bool bypasses, size_t infinite) {
  std::vector<double> first(count), second(count), means(count);
  for (size_t i = 0; i < count; ++i) {
    first[i] = i == infinite ? INFINITY : i % 61;
    second[i] = i % 7;
    means[i] = (first[i] + second[i]) / 2;
  }
  const Bytes own = reference::encode(type, first), expected = reference::encode(type, means);
  Bytes other = reference::encode(type, second), out(offset + expected.size());
  const std::byte* const sources[] = {own.data(), other.data()};
  const bool is_finite = combine({type, type, {1, 2}}, sources, 2, out.data() + offset, count,
                                 {other.data(), bypasses});
  EXPECT_EQ(is_finite, infinite >= count);
  EXPECT_TRUE(other == expected);
  EXPECT_TRUE(Bytes(out.begin() + offset, out.end()) == expected);
  EXPECT_TRUE(Bytes(out.begin(), out.begin() + offset) == Bytes(offset));
}

TEST(Stores, ChangeNoBitAtAnyAlignment) {
  for (DType type : {DType::Float32, DType::BFloat16, DType::Float64}) {
    for (size_t count : {5, 1024, 1061}) {
      for (size_t offset : {0, 1, 4, 16, 32, 48, 60}) {
        for (size_t infinite : {size_t{0}, count / 2, count - 1, count}) {
          SCOPED_TRACE(testing::Message() << count << " elements at " << offset);
          expect_both_results(type, count, offset, false, infinite);
          expect_both_results(type, count, offset, true, infinite);
        }
      }
    }
  }
}

}  // namespace
}  // namespace perseus
