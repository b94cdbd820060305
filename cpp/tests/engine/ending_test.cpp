#include "tests/harness/requests.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;

class Ending : public testing::TestWithParam<Plan> {
 protected:
  static int last_rank() { return static_cast<int>(GetParam().host_of_rank.size()) - 1; }
  static std::string who(int rank) {
    return "rank " + std::to_string(rank) + " on host h" +
           std::to_string(GetParam().host_of_rank[rank]);
  }
  static Plan with_puppet() {
    Plan plan = GetParam();
    plan.puppet = last_rank();
    return plan;
  }
};

// In each plan the last rank is not a leader.
INSTANTIATE_TEST_SUITE_P(, Ending,
                         testing::Values(Plan{"OneHost", {0, 0, 0}, 4, true, {12}},
                                         Plan{"OneCrowdedHost", {0, 0, 0}, 1},
                                         Plan{"TwoLevels", {0, 0, 1, 1}, 2},
                                         Plan{"Flat", {0, 1, 1}, 2, false}),
                         testing::PrintToStringParamName());

TEST_P(Ending, AShutdownNamesTheRankThatLeft) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    expect_working_sum(job, rank, engine, "last");
    if (rank == last_rank()) engine.shutdown();
    Floats values{1};
    const std::string expected = "shutdown: " + who(last_rank()) + " has shut down or exited";
    EXPECT_EQ(outcome(engine, sum_of("too late", values)), expected);
    engine.shutdown();
    EXPECT_EQ(outcome(engine, sum_of("later still", values)), expected);
    EXPECT_EQ(values, Floats{1});
    EXPECT_FALSE(engine.fault());
  });
}

TEST_P(Ending, WorkInFlightAtAShutdownEndsAlikeOnAllRanks) {
  for (int round = 0; round < 6; ++round) {
    Job job(GetParam());
    std::vector<std::vector<bool>> done(job.size());
    job.on_each_rank([&](int rank, Engine& engine) {
      std::vector<Floats> tensors(10, Floats(20'000, 1));
      std::vector<OperationPtr> operations;
      for (Floats& tensor : tensors) operations.push_back(engine.submit(gradient_of("", tensor)));
      // One rank leaves, or several at once, with the rest of the work at any stage.
      if (rank == round % job.size() || round >= 4) {
        outcome(engine, operations[round]);
        engine.shutdown();
        for (const auto& operation : operations) EXPECT_TRUE(operation->is_finished());
      }
      for (size_t i = 0; i < tensors.size(); ++i) {
        const std::string result = outcome(engine, operations[i]);
        done[rank].push_back(result == "done");
        EXPECT_TRUE(result == "done" || starts_with(result, "shutdown: ")) << result;
        EXPECT_TRUE(tensors[i] == Floats(20'000, result == "done" ? job.size() : 1));
      }
      EXPECT_FALSE(engine.fault());
    });
    for (const auto& each : done) EXPECT_EQ(each, done[0]);
  }
}

TEST_P(Ending, ADeadRankIsNamedToThoseWhoWaitForNegotiation) {
  Job job(with_puppet());
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values{1};
    const OperationPtr operation = engine.submit(sum_of("x", values));
    if (rank == 0) job.kill_puppet();
    EXPECT_TRUE(
        starts_with(outcome(engine, operation), "broken: " + who(last_rank()) + " is gone"));
    EXPECT_TRUE(starts_with(outcome(engine, sum_of("y", values)), "broken: "));
    EXPECT_TRUE(engine.fault());
  });
}

// The tensors are freed at once, so a sanitizer sees any later use.
void expect_failure_inside_collective(Job& job, const std::string& cause) {
  Floats unused(100'000);
  for (const char* name : {"x", "y", "z"}) job.puppet_posts(gradient_of(name, unused));
  job.on_each_rank([&](int, Engine& engine) {
    std::vector<Floats> tensors(3, unused);
    const OperationPtr operations[] = {engine.submit(gradient_of("x", tensors[0])),
                                       engine.submit(gradient_of("y", tensors[1])),
                                       engine.submit(gradient_of("z", tensors[2]))};
    for (int i = 2; i >= 0; --i) {
      EXPECT_TRUE(starts_with(outcome(engine, operations[i]), "broken: " + cause));
      tensors.pop_back();
    }
  });
}

TEST_P(Ending, ARankThatDiesInsideACollectiveReleasesTheOthers) {
  Job job(with_puppet());
  const auto killer = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(150ms);
    job.kill_puppet();
  });
  expect_failure_inside_collective(job, who(last_rank()) + " is gone");
}

TEST_P(Ending, ARankThatFreezesInsideACollectiveReleasesTheOthers) {
  Plan plan = with_puppet();
  plan.timeout = 1s;
  Job job(plan);
  expect_failure_inside_collective(job, who(last_rank()) + " is frozen");
}

TEST_P(Ending, ARankThatDiesHoldingTheBoardReleasesTheOthers) {
  Job job(with_puppet());
  job.puppet_takes_board_lock();
  const auto killer = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(100ms);
    job.kill_puppet();
  });
  job.on_each_rank([&](int, Engine& engine) {
    EXPECT_TRUE(starts_with(outcome(engine, Request()), "broken: " + who(last_rank())));
  });
}

// Callers wait for the board with their engine's lock held, which must not stop the heartbeats.
TEST_P(Ending, ARankThatFreezesHoldingTheBoardIsTheOneNamed) {
  Plan plan = with_puppet();
  plan.timeout = 1s;
  Job job(plan);
  job.puppet_takes_board_lock();
  job.on_each_rank([&](int, Engine& engine) {
    const std::string expected = "broken: " + who(last_rank()) + " is frozen";
    EXPECT_TRUE(starts_with(outcome(engine, Request()), expected));
  });
}

TEST_P(Ending, AShutdownDoesNotWaitForADeadRank) {
  Job job(with_puppet());
  const auto killer = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(50ms);
    job.kill_puppet();
  });
  job.on_each_rank([&](int, Engine& engine) { engine.shutdown(); });
  for (int rank = 0; rank < last_rank(); ++rank) {
    EXPECT_NE(outcome(job[rank], Request()), "done");
  }
}

}  // namespace
}  // namespace perseus
