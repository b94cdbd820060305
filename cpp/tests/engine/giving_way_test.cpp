#include "tests/harness/requests.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;

class GivingWay : public testing::TestWithParam<Plan> {};

INSTANTIATE_TEST_SUITE_P(, GivingWay,
                         testing::Values(Plan{"OneHost", {0, 0, 0}, 4, true, {12}},
                                         Plan{"OneCrowdedHost", {0, 0, 0}, 1},
                                         Plan{"TwoLevels", {0, 1, 1}}),
                         testing::PrintToStringParamName());

TEST_P(GivingWay, TheOperationStaysInFlight) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    for (int step = 0; step < 6; ++step) {
      Floats values{1};
      OperationPtr operation;
      if (rank == step % job.size()) {
        operation = engine.submit(gradient_of("g", values), true);
        EXPECT_EQ(outcome(engine, operation, {2}), "in flight");
      }
      ASSERT_EQ(outcome(engine, Request()), "done");
      if (!operation) operation = engine.submit(gradient_of("g", values));
      ASSERT_EQ(outcome(engine, operation), "done");
      EXPECT_EQ(values, Floats{3});
    }
  });
}

TEST_P(GivingWay, ALowerLevelKeepsWaitingIfAHigherOneIsEnough) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats early{1}, late{1};
    if (rank == 0) {
      EXPECT_EQ(outcome(engine, gradient_of("early", early), {2}), "in flight");
    }
    EXPECT_EQ(outcome(engine, gradient_of("late", late), {1}), "done");
  });
}

// Rank 2 is outside the process set, and busy.
TEST_P(GivingWay, TheNextLevelFollowsIfRanksAreStillStuck) {
  Job job(GetParam());
  for (const Team& team : {job.everyone(), job.add_set({0, 1})}) {
    std::atomic<bool> has_given_way = false;
    job.on_each_rank([&](int rank, Engine& engine) {
      if (team.index_of(rank) < 0) return;
      if (rank < 2) {
        Floats values{1};
        const OperationPtr own =
            engine.submit(in_set(team, gradient_of("of " + std::to_string(rank), values)));
        EXPECT_EQ(outcome(engine, own, {2 - rank}), "in flight");
        EXPECT_EQ(has_given_way.exchange(true), rank == 1);
      }
      EXPECT_EQ(outcome(engine, in_set(team, Request())), "done");
    });
  }
}

TEST_P(GivingWay, NoWaitDoesForARankThatIsBusy) {
  Job job(GetParam());
  const Team team = job.add_set({0, 1, 2});
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values{1};
    if (rank == 2) std::this_thread::sleep_for(200ms);
    EXPECT_EQ(outcome(engine, in_set(team, gradient_of("g", values)), {2}), "done");
  });
}

TEST_P(GivingWay, APassiveWaitForTheSameOperationGoesOn) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values{1};
    std::future<std::string> passive;
    if (rank == 0) {
      const OperationPtr operation = engine.submit(gradient_of("g", values));
      passive = std::async(std::launch::async, [&engine, operation] {
        WaitOptions options{2};
        options.is_passive = true;
        return outcome(engine, operation, options);
      });
      EXPECT_EQ(outcome(engine, operation, {2}), "in flight");
    }
    EXPECT_EQ(outcome(engine, Request()), "done");
    EXPECT_EQ(rank == 0 ? passive.get() : outcome(engine, gradient_of("g", values)), "done");
  });
}

TEST_P(GivingWay, AWaitBehindAnotherUseOfTheNameDoesToo) {
  Job job(GetParam());
  const Team team = job.add_set({0, 1});
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats first{1}, second{1};
    if (rank == 0) {
      engine.submit(in_set(team, gradient_of("g", first)));
      EXPECT_EQ(outcome(engine, in_set(team, gradient_of("g", second)), {1}), "in flight");
    }
    if (rank < 2) {
      EXPECT_EQ(outcome(engine, in_set(team, Request())), "done");
    }
  });
}

}  // namespace
}  // namespace perseus
