#include "collectives/payload.h"

#include <gtest/gtest.h>

#include "support/mapping.h"

namespace perseus {
namespace {

constexpr size_t kBeyond32Bits = (size_t{1} << 32) + 77;

TEST(Payload, SlicesCoverEveryElementOnce) {
  for (size_t count : {size_t{0}, size_t{1}, size_t{64}, size_t{1000}, kBeyond32Bits}) {
    for (int parts : {1, 2, 3, 7, 64}) {
      size_t covered = 0;
      for (int index = 0; index < parts; ++index) {
        const Range slice = slice_of(count, parts, index);
        ASSERT_EQ(slice.first, covered);
        covered += slice.count;
      }
      EXPECT_EQ(covered, count);
      EXPECT_EQ(slice_of(count, parts, parts).count, 0u);
    }
  }
}

TEST(Payload, ReachesElementsBeyond32Bits) {
  const Mapping untouched(kBeyond32Bits);
  std::byte* const last = untouched.data() + kBeyond32Bits - 1;
  *last = std::byte{3};
  std::byte next{4};
  Segment huge{untouched.data(), untouched.data(), kBeyond32Bits};
  Segment tiny{&next, &next, 1};
  Payload payload;
  payload.add(huge);
  payload.add(tiny);

  const Range seam = payload.window(kBeyond32Bits - 1, 100);
  ASSERT_EQ(seam.count, 2u);
  std::byte packed[2];
  payload.pack(seam, {DType::UInt8, DType::UInt8}, packed);
  payload.unpack(seam, {DType::UInt8, DType::UInt8, {10}}, packed);
  EXPECT_EQ(*last, std::byte{30});
  EXPECT_EQ(next, std::byte{40});
}

}  // namespace
}  // namespace perseus
