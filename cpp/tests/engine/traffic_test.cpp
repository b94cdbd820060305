#include "tests/harness/reference.h"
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

// The puppet would never answer a snapshot, and no decision is read before that.
TEST(Traffic, RanksSwapNoSnapshotsOverADecisionThatWasOnlySlow) {
  Plan plan{"", {0, 1}, 1};
  plan.puppet = 0;
  Job job(plan);
  const auto all_blocked_before = [](uint64_t batch) {
    return Ticket{Ticket::kStall, batch, Ticket::kSupersedes};
  };
  std::vector<OperationPtr> barriers;
  while (barriers.size() < 3) barriers.push_back(job[1].submit(Request()));
  job.puppet_sends({Frame::kDecided, {barriers[0]->ticket, all_blocked_before(1)}});
  job.puppet_sends({Frame::kDecided, {barriers[1]->ticket}});
  job.puppet_sends({Frame::kDecided, {all_blocked_before(2)}});
  job.puppet_sends({Frame::kDecided, {barriers[2]->ticket}});
  for (const OperationPtr& barrier : barriers) EXPECT_EQ(outcome(job[1], barrier), "done");
  EXPECT_EQ(job.network().exchanges(), 0u);
  job.kill_puppet();
}

TEST(Traffic, ARequestTakesItsTurnAmongTheLanesThatItAsksFor) {
  const auto turns_among = [](int lanes) {
    TaskQueue queue(3, 3);
    Request request;
    request.lanes = lanes;
    std::vector<uint64_t> turns;
    while (turns.size() < 4) {
      queue.push({{std::make_shared<Operation>(request, 1)}, {}});
      const Task task = queue.start().value();
      turns.push_back(task.lane);
      queue.finish(task);
    }
    return turns;
  };
  EXPECT_EQ(turns_among(1), (std::vector<uint64_t>{0, 0, 0, 0}));
  EXPECT_EQ(turns_among(2), (std::vector<uint64_t>{0, 1, 0, 1}));
  EXPECT_EQ(turns_among(kAllLanes), (std::vector<uint64_t>{0, 1, 2, 0}));
}

// The values are beyond FP16, which would have them sent again and so give the exact sum.
TEST(Traffic, BF16RoundsEachValueAndTheSumAndHasTheRangeOfFP32) {
  const auto rounded = [](double value) { return reference::round_to(DType::BFloat16, value); };
  const auto value_of = [](int rank, size_t i) { return 70'001.0f + 37 * i + 1234 * rank; };
  Floats expected(kElements);
  for (size_t i = 0; i < kElements; ++i) {
    expected[i] = rounded(rounded(value_of(0, i)) + rounded(value_of(1, i)));
  }
  for (int second_host : {0, 1}) {
    Job job({"", {0, second_host}, 1});
    job.on_each_rank([&](int rank, Engine& engine) {
      Floats values(kElements);
      for (size_t i = 0; i < kElements; ++i) values[i] = value_of(rank, i);
      Request request = sum_of("x", values);
      request.compress = Compress::Everywhere;
      request.compressed_type = DType::BFloat16;
      EXPECT_EQ(outcome(engine, request), "done");
      EXPECT_TRUE(values == expected);
    });
    EXPECT_EQ(job.network().bytes_moved(), second_host * kFullBytes / 2);
  }
}

// A host's sum is 257 * 1024, which BF16 rounds to 256 * 1024 and FP16 would have sent again.
TEST(Traffic, InTwoLevelsBF16CarriesTheHostsSums) {
  Job job({"", {0, 0, 1, 1}, 1});
  for (Compress where : {Compress::BetweenHosts, Compress::Everywhere}) {
    const size_t before = job.network().bytes_moved();
    job.on_each_rank([&](int rank, Engine& engine) {
      Floats values(kElements, rank % 2 ? 1024 : 256 * 1024);
      Request request = sum_of("x", values);
      request.compress = where;
      request.compressed_type = DType::BFloat16;
      EXPECT_EQ(outcome(engine, request), "done");
      EXPECT_TRUE(values == Floats(kElements, 512 * 1024));
    });
    EXPECT_EQ(job.network().bytes_moved() - before, kFullBytes / 2);
  }
}

class Pipelined : public testing::TestWithParam<Plan> {};

INSTANTIATE_TEST_SUITE_P(, Pipelined,
                         testing::Values(Plan{"Whole", {0, 1}, 1}, Plan{"InSlices", {0, 1, 2}, 1},
                                         Plan{"TwoLevels", {0, 0, 1, 2}, 1}),
                         testing::PrintToStringParamName());

// The second and third of six pieces overflow, and are sent again while later ones are under way.
TEST_P(Pipelined, ThreePiecesAreUnderWayAndAResendKeepsTheirOrder) {
  constexpr size_t kPiece = (64 << 10) / sizeof(float);
  Plan plan = GetParam();
  plan.least_buffers = true;
  Job job(plan);
  Floats each(5 * kPiece + 7);
  for (size_t i = 0; i < each.size(); ++i) each[i] = i % 251;
  each[kPiece + 5] = each[3 * kPiece - 1] = 40'001;
  Floats expected = each;
  for (float& value : expected) value *= job.size();
  job.on_each_rank([&](int, Engine& engine) {
    Floats values = each;
    Request request = sum_of("x", values);
    request.compress = Compress::Everywhere;
    EXPECT_EQ(outcome(engine, request), "done");
    EXPECT_TRUE(values == expected);
  });
  EXPECT_EQ(job.network().most_under_way(), 3u);
}

}  // namespace
}  // namespace perseus
