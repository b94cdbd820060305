#include <random>

#include "tests/harness/requests.h"

namespace perseus {
namespace {

Plan with_a_core_each(int ranks) { return {"", std::vector<int>(ranks, 0), 4, true, {ranks}}; }

// As the binding does.
std::string eagerly_or_not(Engine& engine, const Request& request) {
  return engine.allreduce_eagerly(request) ? "done" : outcome(engine, request);
}

// The delays are around the time for which a rank waits, so that some give up as the last one
// comes.
TEST(Eager, RanksThatComeLateOrSubmitStayInStep) {
  for (const int ranks : {1, 2, 3}) {
    Job job(with_a_core_each(ranks));
    job.on_each_rank([&](int rank, Engine& engine) {
      std::mt19937 random(rank);
      for (int round = 0; round < 600; ++round) {
        const size_t count = std::array{1, 14, 15, 1000}[round % 7 % 4];
        Floats values(count, round * (rank + 1));
        const Request request = sum_of(round % 3 ? "" : "x", values);
        const auto until = Clock::now() + std::chrono::microseconds(round % 2 * (random() % 50));
        while (Clock::now() < until) relax();
        ASSERT_EQ(random() % 16 ? eagerly_or_not(engine, request) : outcome(engine, request),
                  "done");
        ASSERT_EQ(values, Floats(count, round * ranks * (ranks + 1) / 2));
      }
    });
  }
}

TEST(Eager, RequestsThatDifferGetTheUsualError) {
  Job job(with_a_core_each(2));
  job.on_each_rank([&](int rank, Engine& engine) {
    for (int round = 0; round < 50; ++round) {
      Floats values(2 + rank * (round % 2), 1);
      Request request = sum_of("x", values);
      request.average = round % 2 == 0 && rank == 1;
      EXPECT_TRUE(starts_with(eagerly_or_not(engine, request), "mismatch: "));
      EXPECT_EQ(values, Floats(values.size(), 1));
    }
    expect_working_sum(job, rank, engine, "after");
  });
}

TEST(Eager, ItOvertakesNothing) {
  Job job(with_a_core_each(2));
  job.on_each_rank([&](int, Engine& engine) {
    for (int round = 0; round < 100; ++round) {
      Floats values{1};
      const OperationPtr earlier = engine.submit(gradient_of("x", values));
      Request second = sum_of("y", values);
      second.average = true;
      EXPECT_EQ(eagerly_or_not(engine, second), "done");
      EXPECT_TRUE(earlier->is_finished());
      EXPECT_EQ(values, Floats{2});
    }
  });
}

TEST(Eager, ARankThatIsAloneChangesNothing) {
  Job job(with_a_core_each(2));
  Floats values{1};
  EXPECT_FALSE(job[0].allreduce_eagerly(sum_of("", values)));
  EXPECT_FALSE(job[1].allreduce_eagerly(sum_of("", values)));
  EXPECT_EQ(values, Floats{1});
  job.on_each_rank([&](int rank, Engine& engine) { expect_working_sum(job, rank, engine, ""); });
}

TEST(Eager, ItEndsWithTheJob) {
  Job job(with_a_core_each(1));
  Floats values{1};
  EXPECT_TRUE(job[0].allreduce_eagerly(sum_of("", values)));
  job[0].shutdown();
  EXPECT_FALSE(job[0].allreduce_eagerly(sum_of("", values)));
}

TEST(RunIfDecided, TheLastRankRunsItAndTheFirstLeavesItToAWorker) {
  Job job(with_a_core_each(2));
  Floats first{1}, last{2};
  const OperationPtr early = job[0].submit(gradient_of("x", first), true);
  job[0].run_if_decided(early);
  EXPECT_FALSE(early->is_finished());
  const OperationPtr late = job[1].submit(gradient_of("x", last), true);
  job[1].run_if_decided(late);
  EXPECT_EQ(outcome(job[1], late), "done");
  EXPECT_EQ(outcome(job[0], early), "done");
  EXPECT_EQ(first, Floats{3});
  EXPECT_EQ(last, Floats{3});
}

}  // namespace
}  // namespace perseus
