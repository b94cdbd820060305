#include "tests/harness/requests.h"

// The process set whose allreduces run as they are submitted.
namespace perseus {
namespace {

class Replay : public testing::TestWithParam<Plan> {
 protected:
  OperationPtr replay(int rank, const std::string& name, Floats& values) {
    return job_[rank].submit(in_set(team_, gradient_of(name, values)));
  }
  static std::string last_rank() {
    return "rank 2 on host h" + std::to_string(GetParam().host_of_rank[2]);
  }

  Job job_{GetParam()};
  const Team team_ = job_.add_set({0, 1, 2}, true);
};

INSTANTIATE_TEST_SUITE_P(, Replay,
                         testing::Values(Plan{"OneHost", {0, 0, 0}, 1},
                                         Plan{"TwoLevels", {0, 0, 1}, 1}),
                         testing::PrintToStringParamName());

// Negotiation would pair no two of these names. Rank 0 starts on them before an ordinary sum and
// the others after it, so they must not hold up the job's only lane.
TEST_P(Replay, SumsPairUpByTheirOrderBesideOrdinaryTraffic) {
  job_.on_each_rank([&](int rank, Engine& engine) {
    if (rank != 0) expect_working_sum(job_, rank, engine, "ordinary");
    std::vector<Floats> tensors;
    std::vector<OperationPtr> operations;
    for (int i = 0; i < 4; ++i) tensors.emplace_back(1 + 3000 * i, 10.0f * i + rank);
    for (Floats& tensor : tensors) operations.push_back(replay(rank, std::to_string(rank), tensor));
    if (rank == 0) expect_working_sum(job_, rank, engine, "ordinary");
    for (int i = 0; i < 4; ++i) {
      EXPECT_EQ(outcome(engine, operations[i]), "done");
      EXPECT_TRUE(tensors[i] == Floats(1 + 3000 * i, 30.0f * i + 3));
    }
  });
}

TEST_P(Replay, ARankThatFailsTheJobEndsTheOthersWait) {
  job_.on_each_rank([&](int rank, Engine& engine) {
    Floats first{1}, second{1};
    std::vector<OperationPtr> operations;
    if (rank != 2) operations = {replay(rank, "a", first), replay(rank, "b", second)};
    outcome(engine, Request());
    if (rank == 2) engine.fail("it departed");
    for (const OperationPtr& operation : operations) {
      EXPECT_EQ(outcome(engine, operation), "broken: " + last_rank() + " failed: it departed");
    }
  });
}

// The optimizer gives up its round on any error, and so on that of another rank's exit too.
TEST_P(Replay, ARankThatGivesUpAfterAnotherHasLeftTakesNoBlame) {
  job_[2].leave_after_exception();
  EXPECT_TRUE(starts_with(outcome(job_[0], Request()), "shutdown: " + last_rank()));
  job_[0].fail("it departed");
  EXPECT_FALSE(job_[0].fault());
  job_[0].shutdown();
  job_[0].fail("it departed");
  EXPECT_FALSE(job_[0].fault());
}

TEST_P(Replay, AShutdownCompletesWhatAllHaveSubmitted) {
  std::vector<Floats> values(3, Floats(50'000, 1));
  std::vector<OperationPtr> operations;
  for (int rank = 0; rank < 3; ++rank) operations.push_back(replay(rank, "a", values[rank]));
  job_.on_each_rank([&](int rank, Engine& engine) {
    engine.shutdown();
    EXPECT_EQ(operations[rank]->state(), Operation::State::Done);
    EXPECT_TRUE(values[rank] == Floats(50'000, 3));
    EXPECT_FALSE(engine.fault());
    EXPECT_TRUE(starts_with(outcome(engine, replay(rank, "b", values[rank])), "shutdown: "));
  });
}

TEST_P(Replay, AShutdownEndsWhatTheLeaverNeverSubmitted) {
  std::vector<Floats> values(2, Floats{1});
  const OperationPtr operations[] = {replay(0, "a", values[0]), replay(1, "a", values[1])};
  job_[2].shutdown();
  for (int rank = 0; rank < 2; ++rank) {
    EXPECT_TRUE(starts_with(outcome(job_[rank], operations[rank]),
                            "broken: " + last_rank() + " has shut down or exited"));
  }
}

}  // namespace
}  // namespace perseus
