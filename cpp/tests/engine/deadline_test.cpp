#include "tests/harness/requests.h"

// A transfer that both ends have started has a deadline, and no other has.
namespace perseus {
namespace {

constexpr Duration kShortTimeout = std::chrono::seconds(1);

Plan impatient(std::vector<int> host_of_rank) {
  Plan plan{"", std::move(host_of_rank), 1};
  plan.timeout = kShortTimeout;
  return plan;
}

// Neither leads its host, so question and answer take the longest way through the tree.
TEST(Deadline, ASilentLinkEndsTheJobOnAllRanksAndBothEndsAreNamed) {
  for (const bool replays : {false, true}) {
    Plan plan = impatient({0, 1, 1, 2, 2});
    plan.two_level = false;
    Job job(plan);
    const Team team = replays ? job.add_set(job.everyone().ranks, true) : job.everyone();
    job.network().black_hole(2, 4);
    job.on_each_rank([&](int, Engine& engine) {
      Floats values(100'000);
      const std::string result = outcome(engine, in_set(team, gradient_of("x", values)));
      for (const char* words : {"rank 2 on host h1", " is cut off from ", "rank 4 on host h2",
                                "no progress for 1 s (GLOO_TIMEOUT_SECONDS)"}) {
        EXPECT_NE(result.find(words), std::string::npos) << result;
      }
      EXPECT_EQ(engine.fault().value().kind, Failure::kSilent);
    });
  }
}

TEST(Deadline, APeerThatIsLateIsWaitedFor) {
  Job job(impatient({0, 1, 1, 2}));
  const Team team = job.add_set(job.everyone().ranks, true);
  job.on_each_rank([&](int rank, Engine& engine) {
    if (rank == 2) std::this_thread::sleep_for(2 * kShortTimeout);
    Floats values(100'000, 1);
    EXPECT_EQ(outcome(engine, in_set(team, gradient_of("x", values))), "done");
    EXPECT_TRUE(values == Floats(100'000, 4));
  });
}

}  // namespace
}  // namespace perseus
