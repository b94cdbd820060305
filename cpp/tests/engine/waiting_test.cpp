#include "tests/harness/requests.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;

// Ranks that count fewer cores than ranks prefer larger slots, and run fewer tasks at once.
TEST(Waiting, RanksOfAHostMayDifferInTheirCores) {
  for (const std::vector<int>& cores : {std::vector{12, 1, 6}, std::vector{1, 12, 6}}) {
    Job job({"", {0, 0, 0}, 4, true, cores});
    job.on_each_rank([&](int rank, Engine& engine) {
      std::vector<Floats> tensors(12, Floats(1000, rank + 1));
      tensors[0] = Floats(150'000, rank + 1);
      std::vector<OperationPtr> operations;
      for (Floats& tensor : tensors) operations.push_back(engine.submit(gradient_of("", tensor)));
      for (size_t i = 0; i < tensors.size(); ++i) {
        EXPECT_EQ(outcome(engine, operations[i]), "done");
        EXPECT_TRUE(tensors[i] == Floats(tensors[i].size(), 6)) << "tensor " << i;
      }
    });
  }
}

// Each thread looks at the operation first, with no lock, as a Python handle does.
TEST(Waiting, SeveralThreadsMayWaitForOneOperation) {
  Job job({"", {0, 0}});
  Floats values{1}, others{2};
  const OperationPtr operation = job[0].submit(sum_of("x", values), true);
  const auto wait = [&] {
    return operation->is_attended || !operation->is_finished() ? outcome(job[0], operation)
                                                               : "done";
  };
  auto first = std::async(std::launch::async, wait);
  auto second = std::async(std::launch::async, wait);
  std::this_thread::sleep_for(20ms);
  EXPECT_EQ(outcome(job[1], sum_of("x", others)), "done");
  EXPECT_EQ(first.get(), "done");
  EXPECT_EQ(second.get(), "done");
  EXPECT_EQ(values, Floats{3});

  // With no caller left, the worker of rank 0 has to be woken.
  const OperationPtr unattended = job[0].submit(sum_of("x", values));
  EXPECT_EQ(outcome(job[1], sum_of("x", others)), "done");
  EXPECT_EQ(outcome(job[0], unattended), "done");
}

TEST(Waiting, ALimitNamesTheRankThatHasNotComeEvenToAPassiveWait) {
  Job job({"", {0, 1}});
  WaitOptions options;
  options.is_passive = true;
  options.limit = 20ms;
  EXPECT_TRUE(starts_with(outcome(job[0], Request(), options),
                          "broken: rank 1 on host h1 has not submitted unnamed operation 1"));
}

TEST(Waiting, AnInterruptedOperationIsCompletedWithoutItsCaller) {
  Job job({"", {0, 0}});
  Floats values{1}, others{2};
  const OperationPtr operation = job[0].submit(sum_of("x", values), true);
  WaitOptions options;
  options.interrupt = [] { throw std::domain_error("interrupted"); };
  EXPECT_THROW(job[0].wait(operation, options), std::domain_error);
  EXPECT_EQ(outcome(job[1], sum_of("x", others)), "done");
  EXPECT_EQ(outcome(job[0], operation), "done");
  EXPECT_EQ(values, Floats{3});
}

TEST(Waiting, ACallerEscapesFromACollectiveInWhichAPeerHasStopped) {
  Plan plan{"", {0, 0}};
  plan.puppet = 1;
  Job job(plan);
  Floats values{1};
  const OperationPtr operation = job[0].submit(sum_of("x", values), true);
  job.puppet_posts(sum_of("x", values));
  WaitOptions options;
  options.wants_out = [] { return true; };
  try {
    job[0].wait(operation, options);
    FAIL() << "it finished";
  } catch (const JobError& error) {
    EXPECT_STREQ(error.what(),
                 "rank 0 on host h0 failed: it was interrupted in the middle of a collective");
  }
}

TEST(Waiting, AnInterruptedShutdownStopsTheEngineAllTheSame) {
  Plan plan{"", {0, 0}};
  plan.puppet = 1;
  Job job(plan);
  EXPECT_THROW(job[0].shutdown([] { throw std::domain_error("interrupted"); }), std::domain_error);
  EXPECT_NE(outcome(job[0], Request()), "done");
}

TEST(Waiting, UsesOfOneNameCountTowardsTheLimitAndAllEndWithTheJob) {
  Job job({"", {0, 0}});
  Floats values{1};
  OperationPtr last;
  for (size_t i = 0; i < kMostPending; ++i) last = job[0].submit(sum_of("x", values));
  EXPECT_THROW(job[0].submit(sum_of("x", values)), std::invalid_argument);
  job[1].shutdown();
  EXPECT_TRUE(starts_with(outcome(job[0], last), "shutdown: "));
}

TEST(Waiting, ATimedWaitLeavesTheOperationInFlight) {
  for (const std::vector<int>& hosts : {std::vector{0, 0}, std::vector{0, 1}}) {
    Job job({"", hosts});
    Floats values{1}, others{2};
    const OperationPtr operation = job[0].submit(sum_of("x", values), true);
    for (const Duration time : {0ms, 2ms, 70ms}) {
      const auto start = Clock::now();
      EXPECT_EQ(outcome(job[0], operation, {0, time}), "in flight");
      EXPECT_GE(Clock::now() - start, time);
    }
    EXPECT_EQ(outcome(job[1], sum_of("x", others)), "done");
    EXPECT_EQ(outcome(job[0], operation), "done");
    EXPECT_EQ(values, Floats{3});
  }
}

TEST(Waiting, ATimedWaitGoesOnOnceTheOperationIsAgreedOn) {
  Job job({"", {0, 1}});
  std::promise<void> started;
  const OperationPtr operation = job[0].submit(allgather_calling("x", [&] {
    started.set_value();
    std::this_thread::sleep_for(100ms);
  }));
  job[1].submit(allgather_calling("x", [] {}));
  started.get_future().wait();
  EXPECT_EQ(outcome(job[0], operation, {0, 1ms}), "done");
}

}  // namespace
}  // namespace perseus
