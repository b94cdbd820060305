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

// A caller who runs a task hears no signal, so between hosts it must leave others' to the workers.
TEST(Deadline, ACallerRunsNoTaskButItsOwnSmallOne) {
  Job job({"", {0, 1}, 1});
  Floats own{1}, other{2};
  const OperationPtr small = job[0].submit(sum_of("small", own), true);
  std::thread caller([&] { EXPECT_EQ(outcome(job[0], small), "done"); });
  const std::thread::id callers = caller.get_id();
  std::vector<OperationPtr> gathers;
  for (int rank : {0, 1}) {
    gathers.push_back(job[rank].submit(
        allgather_calling("gather", [&] { EXPECT_NE(std::this_thread::get_id(), callers); })));
  }
  EXPECT_EQ(outcome(job[1], gathers[1]), "done");
  EXPECT_EQ(outcome(job[1], sum_of("small", other)), "done");
  caller.join();
  EXPECT_EQ(own, Floats{3});
}

}  // namespace
}  // namespace perseus
