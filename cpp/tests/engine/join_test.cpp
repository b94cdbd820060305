#include "tests/harness/requests.h"
#include "tests/harness/sample.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;

class JoinProperty : public testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(, JoinProperty, testing::Range(0, seed_count() * 2 / 3));

TEST_P(JoinProperty, RanksWithUnevenWorkGetWhatTheReferenceComputes) {
  Dice dice(GetParam());
  Job job(random_plan(dice));
  const Teams teams(job, 2, dice);
  std::vector<std::vector<Sample>> epochs(3);
  for (std::vector<Sample>& samples : epochs) samples = uneven_samples(job, teams, 20'000, dice);
  std::vector<std::vector<int>> last_to_join(job.size());
  job.on_each_rank([&](int rank, Engine& engine) {
    Dice own(1000 * GetParam() + rank);
    for (const std::vector<Sample>& samples : epochs) {
      std::vector<Sample::Memory> memory(samples.size());
      Operations operations(samples.size());
      for (size_t i = 0; i < samples.size(); ++i) {
        if (!samples[i].is_for(rank)) continue;
        if (own.one_in(8)) std::this_thread::sleep_for(own.below(3000) * 1us);
        operations[i] = engine.submit(samples[i].request_for(rank, memory[i]));
        if (own.one_in(2)) engine.wait(operations[i]);
      }
      // Those of the whole job may stay in flight.
      for (const OperationPtr& operation : operations) {
        if (operation && operation->request.set != 0) engine.wait(operation);
      }
      const OperationPtr join = engine.submit(joining(), true);
      EXPECT_EQ(outcome(engine, join), "done");
      last_to_join[rank].push_back(join->last_to_join);
      for (size_t i = 0; i < samples.size(); ++i) {
        if (!operations[i]) continue;
        EXPECT_EQ(outcome(engine, operations[i]), "done");
        samples[i].expect_result(rank, memory[i], *operations[i]);
      }
    }
  });
  for (const std::vector<int>& each : last_to_join) EXPECT_EQ(each, last_to_join[0]);
}

class Join : public testing::TestWithParam<Plan> {};

INSTANTIATE_TEST_SUITE_P(, Join,
                         testing::Values(Plan{"OneHost", {0, 0, 0}, 4, true, {12}},
                                         Plan{"TwoHosts", {0, 1, 1}, 2}),
                         testing::PrintToStringParamName());

TEST_P(Join, WhatNeedsEveryRankFailsAndTheLastToJoinIsTold) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    if (rank == 1) {
      const std::string result = outcome(engine, allgather_calling("", [] {}));
      EXPECT_NE(result.find("ranks 0, 2: has called join()"), std::string::npos) << result;
    }
    const OperationPtr join = engine.submit(joining(), true);
    EXPECT_EQ(outcome(engine, join), "done");
    EXPECT_EQ(join->last_to_join, 1);
    expect_working_sum(job, rank, engine, "");
  });
}

// Rank 0 answers all of rank 1's operations while that waits for the first. Nobody waits for the
// others until the join is over, and rank 0's join cannot end before the second.
TEST_P(Join, WhatOneJoinedRankHasAnsweredIsAnsweredByAll) {
  Job job(GetParam());
  const Team team = job.add_set({0, 1, 2});
  std::promise<void> filling;
  std::once_flag once;
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats first{1}, second{1};
    Request join = joining();
    OperationPtr sum, gather;
    if (rank == 0) {
      join.fillers = [&, source = join.fillers](auto... arguments) {
        std::call_once(once, [&] { filling.set_value(); });
        return source(arguments...);
      };
    } else {
      if (rank == 1) {
        sum = engine.submit(in_set(team, sum_of("second", second)));
        gather = engine.submit(in_set(team, allgather_calling("third", [] {})));
      }
      if (rank == 2) filling.get_future().wait();
      EXPECT_EQ(outcome(engine, in_set(team, sum_of("first", first))), "done");
    }
    EXPECT_EQ(outcome(engine, join), "done");
    expect_working_sum(job, rank, engine, "after join");
    if (rank != 1) return;
    EXPECT_EQ(outcome(engine, sum), "done");
    EXPECT_NE(outcome(engine, gather).find("ranks 0, 2: has called join()"), std::string::npos);
  });
}

TEST_P(Join, EveryUseOfANameThatWaitsItsTurnIsAnswered) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    std::vector<Floats> values(rank * 10, Floats{1});
    Operations operations;
    for (Floats& each : values) operations.push_back(engine.submit(sum_of("x", each)));
    EXPECT_EQ(outcome(engine, joining()), "done");
    expect_working_sum(job, rank, engine, "x");
    for (size_t use = 0; use < values.size(); ++use) {
      EXPECT_EQ(outcome(engine, operations[use]), "done");
      EXPECT_EQ(values[use][0], use < 10 ? 2 : 1);
    }
  });
}

TEST_P(Join, ARankThatIsLostOrLeavesWhileOthersHaveJoinedIsNamed) {
  for (const std::string ending : {"broken", "shutdown"}) {
    Plan plan = GetParam();
    plan.doomed = 2;
    Job job(plan);
    job.on_each_rank([&](int rank, Engine& engine) {
      if (rank != 2) {
        EXPECT_TRUE(starts_with(outcome(engine, joining()), ending + ": rank 2 on host h"));
        return;
      }
      EXPECT_EQ(outcome(engine, Request()), "done");
      ending == "broken" ? job.cut_off_the_doomed() : engine.shutdown();
    });
  }
}

TEST_P(Join, AFarewellLetsOtherSetsGoOnAndNamesTheRankIfItIsNeeded) {
  Job job(GetParam());
  const Team team = job.add_set({0, 1});
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values{1};
    Request last = sum_of("x", values);
    if (rank < 2) {
      EXPECT_EQ(outcome(engine, in_set(team, last)), "done");
      EXPECT_EQ(outcome(engine, in_set(team, Request())), "done");
      EXPECT_EQ(values, Floats{2});
    } else {
      last = joining();
      last.fillers = {};
    }
    const std::string result = outcome(engine, last);
    EXPECT_NE(result.find("or exited, and never submitted 'x'"), std::string::npos) << result;
  });
}

// The source belongs to the caller of join(), who may destroy it then. It is asked once for an
// allgather's input, and once for its output.
TEST_P(Join, AFailedJoinReturnsOnlyWhenItsFillerSourceIsNotInUse) {
  for (const int fatal_call : {1, 2}) {
    Plan plan = GetParam();
    plan.doomed = 2;
    Job job(plan);
    std::atomic<int> calls = 0;
    const OperationPtr join = [&] {
      Request request = joining();
      request.fillers = [&, source = request.fillers](auto... arguments) {
        if (++calls < fatal_call) return source(arguments...);
        job.cut_off_the_doomed();
        std::this_thread::sleep_for(50ms);
        calls = 0;
        return source(arguments...);
      };
      return job[0].submit(request);
    }();
    Request gather = allgather_calling("x", [] {});
    gather.skips_joined = true;
    for (int rank : {1, 2}) job[rank].submit(gather);
    while (!join->is_finished()) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(calls, 0);
    EXPECT_TRUE(starts_with(outcome(job[0], join), "broken: rank 2 on host h"));
    job[0].shutdown();
  }
}

}  // namespace
}  // namespace perseus
