#include "tests/harness/requests.h"

namespace perseus {
namespace {

// Its next task would meet the peer that is still inside the failed one, and hand it wrong data.
TEST(Failures, ARankStartsNothingAfterItsTaskFailed) {
  for (int round = 0; round < 30; ++round) {
    Job job({"", {0, 0}, 1});
    Gate gate(job);
    std::vector<Floats> values(2, Floats{1});
    std::vector<OperationPtr> gathers, sums;
    for (int rank = 0; rank < 2; ++rank) {
      gathers.push_back(job[rank].submit(allgather_calling("gather", [rank] {
        if (rank == 0) throw std::runtime_error("out of memory");
      })));
      sums.push_back(job[rank].submit(sum_of("sum", values[rank])));
    }
    gate.open();
    for (int rank = 0; rank < 2; ++rank) {
      const std::string expected = "broken: rank 0 on host h0 failed: out of memory";
      ASSERT_EQ(outcome(job[rank], sums[rank]), expected);
      ASSERT_EQ(outcome(job[rank], gathers[rank]), expected);
    }
  }
}

TEST(Failures, ABrokenTransportEndsTheJobOnAllRanks) {
  Job job({"", {0, 0, 1}, 2});
  job.network().cut();
  job.on_each_rank([](int, Engine& engine) {
    Floats values{1};
    const std::string result = outcome(engine, sum_of("x", values));
    EXPECT_NE(result.find("their link broke: it was cut"), std::string::npos) << result;
    EXPECT_TRUE(engine.fault());
  });
}

TEST(Failures, ALostRankEndsTheTransfersOfAllLanes) {
  Plan plan{"", {0, 1}, 2};
  plan.puppet = 1;
  Job job(plan);
  std::vector<Floats> values(2, Floats{1});
  const OperationPtr x = job[0].submit(gradient_of("x", values[0]));
  const OperationPtr y = job[0].submit(gradient_of("y", values[1]));
  job.puppet_sends({Frame::kReady, {x->ticket, y->ticket}});
  while (job.network().exchanges() < 2) std::this_thread::yield();
  job.kill_puppet();
  EXPECT_TRUE(starts_with(outcome(job[0], x), "broken: rank 1 on host h1 is gone"));
  EXPECT_TRUE(starts_with(outcome(job[0], y), "broken: rank 1 on host h1 is gone"));
}

TEST(Failures, ALostRankEndsAllPiecesThatAreUnderWayAndLeavesTheTensorAlone) {
  Plan plan{"", {0, 1}, 1};
  plan.puppet = 1;
  plan.least_buffers = true;
  Job job(plan);
  Floats values(100'000, 1);  // seven pieces
  const OperationPtr sum = job[0].submit(sum_of("x", values));
  job.puppet_sends({Frame::kReady, {sum->ticket}});
  while (job.network().exchanges() < Pipeline::kDepth) std::this_thread::yield();
  job.kill_puppet();
  EXPECT_TRUE(starts_with(outcome(job[0], sum), "broken: rank 1 on host h1 is gone"));
  EXPECT_EQ(job.network().exchanges(), Pipeline::kDepth);
  EXPECT_TRUE(values == Floats(100'000, 1));
}

TEST(Failures, ADecisionOnAnUnknownOperationFailsTheRestOfItsBatch) {
  Plan plan{"", {0, 1}, 1};
  plan.puppet = 0;
  Job job(plan);
  Floats values{1};
  const OperationPtr known = job[1].submit(sum_of("known", values));
  job.puppet_sends({Frame::kDecided, {known->ticket, {12345, 0, 0}}});
  EXPECT_EQ(outcome(job[1], known),
            "broken: rank 1 on host h1 failed: an operation was agreed on that was never posted");
}

// The text has the words by which silence was once recognised.
TEST(Failures, TheKindAndTheCulpritReachEveryHost) {
  Job job({"", {0, 0, 1, 2, 2}, 1});
  job[4].fail("rank 1 on host h0 is frozen or cut off");
  job.on_each_rank([](int, Engine& engine) {
    EXPECT_TRUE(starts_with(outcome(engine, Request()), "broken: rank 4 on host h2 failed"));
    const Failure failure = engine.fault().value();
    EXPECT_EQ(std::tie(failure.kind, failure.rank, failure.host),
              std::tuple(Failure::kFailed, 4, "h2"));
  });
}

TEST(Failures, AMalformedControlMessageNamesItsSender) {
  for (const Frame& frame : {Frame{static_cast<Frame::Type>(99)}, Frame{Frame::kReady},
                             Frame{Frame::kFailure, {}, {Failure::kKindCount}},
                             Frame{Frame::kDecided, {{12345, 0, 0}}}}) {
    Plan plan{"", {0, 1}, 1};
    plan.puppet = 1;
    Job job(plan);
    job.puppet_sends(frame);
    EXPECT_TRUE(starts_with(outcome(job[0], Request()), "broken: rank 1 on host h1 sent "));
  }
}

}  // namespace
}  // namespace perseus
