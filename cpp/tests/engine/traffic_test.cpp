#include "tests/harness/requests.h"

// What crosses the network, which a right result does not show.
namespace perseus {
namespace {

constexpr size_t kElements = 4096;
// Two hosts send each other everything.
constexpr size_t kFullBytes = 2 * kElements * sizeof(float);

size_t bytes_for_sum(Job& job, float value, Compress compress) {
  const size_t before = job.network().bytes_moved();
  job.on_each_rank([&](int, Engine& engine) {
    Floats values(kElements, value);
    Request request = gradient_of("g", values);
    request.compress = compress;
    EXPECT_EQ(outcome(engine, request), "done");
    EXPECT_TRUE(values == Floats(kElements, value * job.size()));
  });
  return job.network().bytes_moved() - before;
}

TEST(Traffic, AByteCrossesOnceHoweverManyRanksAHostHas) {
  Job job({"", {0, 0, 0, 1, 1}, 1});
  EXPECT_EQ(bytes_for_sum(job, 1, Compress::Nowhere), kFullBytes);
  EXPECT_EQ(bytes_for_sum(job, 1, Compress::BetweenHosts), kFullBytes / 2);
  EXPECT_EQ(bytes_for_sum(job, 1, Compress::Everywhere), kFullBytes / 2);
}

TEST(Traffic, ASumThatKeepsOverflowingIsTriedInFP16EverMoreRarely) {
  Job job({"", {0, 1}, 1});
  for (bool is_tried : {true, true, false, true, false, false, false}) {
    EXPECT_EQ(bytes_for_sum(job, 40'001, Compress::BetweenHosts),
              is_tried ? kFullBytes / 2 + kFullBytes : kFullBytes);
  }
  EXPECT_EQ(bytes_for_sum(job, 1, Compress::BetweenHosts), kFullBytes / 2);
}

}  // namespace
}  // namespace perseus
