#include "tests/harness/requests.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;

constexpr int kLast = 3;

class Sets : public testing::TestWithParam<Plan> {
 protected:
  static Plan with_doomed() {
    Plan plan = GetParam();
    plan.doomed = kLast;
    return plan;
  }
  static void expect_last_is_named(int rank, const std::string& result) {
    EXPECT_TRUE(starts_with(result, rank == kLast ? "broken: " : "broken: rank 3 on host h"));
  }
};

INSTANTIATE_TEST_SUITE_P(, Sets,
                         testing::Values(Plan{"OneHost", {0, 0, 0, 0}, 4, true, {12}},
                                         Plan{"OneCrowdedHost", {0, 0, 0, 0}, 1},
                                         Plan{"TwoHosts", {0, 1, 0, 1}, 2}),
                         testing::PrintToStringParamName());

TEST_P(Sets, ComeAndGoWithWorkInFlight) {
  Job job(GetParam());
  const Team teams[] = {{1, {0, 1, 3}}, {2, {1, 2}}, {3, {3}}, {4, {0, 1, 2, 3}}};
  job.on_each_rank([&](int rank, Engine& engine) {
    for (const Team& team : teams) {
      Floats outside(30'000, 1), inside(30'000, 1), lonely{1};
      const OperationPtr across = engine.submit(sum_of("x", outside));
      if (rank == 0) job.add_set(team.ranks);
      ASSERT_EQ(outcome(engine, Request()), "done");
      const int index = team.index_of(rank);
      OperationPtr in_time, too_late;
      if (index >= 0) in_time = engine.submit(in_set(team, sum_of("x", inside)));
      if (index == 1) too_late = engine.submit(in_set(team, sum_of("", lonely)));

      engine.remove_set(team.set);
      EXPECT_THROW(engine.submit(in_set(team, Request())), std::invalid_argument);
      if (in_time) {
        EXPECT_TRUE(in_time->is_finished() && inside == Floats(30'000, team.ranks.size()));
      }
      if (too_late) {
        EXPECT_TRUE(
            starts_with(outcome(engine, too_late), "mismatch: the process set was removed"));
      }
      EXPECT_EQ(outcome(engine, across), "done");
      EXPECT_TRUE(outside == Floats(30'000, 4));
    }
  });
}

// Rank 2 is in neither set, and takes no part. Each rank in turn is late.
TEST_P(Sets, AreReleasedWithTheirPartsByTheirOwnRanks) {
  Job job(GetParam());
  WaitOptions passively;
  passively.is_passive = true;
  for (const int late : {0, 1, kLast}) {
    const Team whole = job.add_set({0, 1, kLast}), part = job.add_set({0, 1}, false, whole.set);
    job.on_each_rank([&](int rank, Engine& engine) {
      Floats outside{1}, inside(30'000, 1), in_part(30'000, 1), lonely{1};
      if (rank == late) {
        EXPECT_EQ(outcome(engine, sum_of("x", outside)), "done");
      }
      std::future<void> release;
      OperationPtr too_late;
      if (rank != 2) {
        engine.submit(in_set(whole, sum_of("", inside)));
        if (rank != kLast) engine.submit(in_set(part, sum_of("", in_part)));
        if (rank == 1) too_late = engine.submit(in_set(part, sum_of("", lonely)));
        release = std::async(std::launch::async, [&] { engine.release_set(whole.set, passively); });
      }
      if (rank != late) {
        EXPECT_EQ(outcome(engine, sum_of("x", outside)), "done");
      }
      if (rank == 2) return;
      release.get();
      EXPECT_TRUE(inside == Floats(30'000, 3) && in_part == Floats(30'000, rank == kLast ? 1 : 2));
      if (too_late) {
        EXPECT_TRUE(
            starts_with(outcome(engine, too_late), "mismatch: the process set was removed"));
      }
      for (const Team& team : {whole, part}) {
        EXPECT_THROW(engine.submit(in_set(team, Request())), std::invalid_argument);
      }
    });
  }
}

TEST_P(Sets, ARankThatHasReleasedOneIsNamedToThoseThatNeedIt) {
  for (const bool is_in_part : {false, true}) {
    Job job(GetParam());
    const Team whole = job.add_set({0, kLast}), part = job.add_set({0, kLast}, false, whole.set);
    job.on_each_rank([&](int rank, Engine& engine) {
      if (rank == kLast) {
        EXPECT_THROW(engine.release_set(whole.set), JobError);
      } else if (rank == 0) {
        const OperationPtr operation = engine.submit(in_set(is_in_part ? part : whole, Request()));
        EXPECT_FALSE(engine.wait(operation, {/*give_way=*/1}));
        const std::string result = outcome(engine, operation);
        EXPECT_TRUE(starts_with(result, "broken: rank 3 on host h")) << result;
        EXPECT_NE(result.find("has destroyed its process group"), std::string::npos) << result;
      }
    });
  }
}

TEST_P(Sets, AShutdownEndsARelease) {
  Job job(GetParam());
  const Team abandoned = job.add_set({0, 1}), released = job.add_set({0, 1});
  job.on_each_rank([&](int rank, Engine& engine) {
    const auto release = [&](const Team& team) {
      return std::async(std::launch::async, [&] { engine.release_set(team.set); });
    };
    std::future<void> in_vain, racing;
    if (rank == 0) in_vain = release(abandoned);
    if (rank < 2) racing = release(released);
    EXPECT_EQ(outcome(engine, Request()), "done");
    engine.shutdown();
    if (rank == 0) {
      EXPECT_THROW(in_vain.get(), JobError);
    }
  });
}

TEST_P(Sets, ARankLostInsideAnOperationIsNamedToMembersAndOthers) {
  Job job(with_doomed());
  const Team team = job.add_set({0, 1, kLast});
  job.on_each_rank([&](int rank, Engine& engine) {
    const Request gather = in_set(team, allgather_calling("x", [&] {
                                    if (rank != kLast) return;
                                    job.cut_off_the_doomed();
                                    while (!engine.fault()) std::this_thread::sleep_for(1ms);
                                    throw std::runtime_error("gone");
                                  }));
    expect_last_is_named(rank, outcome(engine, rank == 2 ? Request() : gather));
  });
}

// The last rank is lost before the removal starts, or while it waits for the set's work.
TEST_P(Sets, ARankLostDuringARemovalIsNamed) {
  for (const bool takes_part : {false, true}) {
    Job job(with_doomed());
    const Team team = job.add_set({0, 1, kLast});
    const auto vanish = [&] {
      std::this_thread::sleep_for(30ms);
      job.cut_off_the_doomed();
      while (!job[kLast].fault()) std::this_thread::sleep_for(1ms);
    };
    job.on_each_rank([&](int rank, Engine& engine) {
      if (rank == kLast && !takes_part) return vanish();
      const auto on_allocate = [=] { rank == kLast ? vanish() : void(); };
      const OperationPtr work =
          engine.submit(rank == 2 ? Request() : in_set(team, allgather_calling("x", on_allocate)));
      try {
        engine.remove_set(team.set);
        ADD_FAILURE() << "the set was removed";
      } catch (const JobError& error) {
        expect_last_is_named(rank, std::string("broken: ") + error.what());
      }
      outcome(engine, work);
    });
  }
}

// The sleeper reads nothing while its one lane is busy. Its second operation is decided meanwhile,
// and would be lost if rank 0 wrote over it.
TEST(SetsAndTheLog, ASetWaitsForAnOutsiderRatherThanLapIt) {
  constexpr size_t kWindow = 1 << 10;
  constexpr size_t kWindowsInLog = Board::kLogLength / kWindow;
  for (const std::vector<int>& hosts : {std::vector{0, 0}, std::vector{0, 1, 1}}) {
    Job job({"", hosts, 1});
    const int sleeper = job.size() - 1;
    const Team busy = job.add_set({0}), idle = job.add_set({sleeper});
    std::promise<void> asleep, woken;
    job[sleeper].submit(in_set(idle, allgather_calling("nap", [&] {
                                 asleep.set_value();
                                 woken.get_future().wait();
                               })));
    asleep.get_future().wait();
    const OperationPtr unread = job[sleeper].submit(in_set(idle, Request()));

    // Most of the log is filled the cheap way, with decisions that concern nobody.
    std::vector<Ticket> others(kWindow, {Ticket::kEventCount, 0, Ticket::kImmediate, 1, 1});
    for (size_t i = 0; i + 1 < kWindowsInLog; ++i) job.post_for(0, others);
    OperationPtr last;
    for (size_t i = 0; i < 2 * kWindow; ++i) last = job[0].submit(in_set(busy, Request()));
    std::this_thread::sleep_for(100ms);
    if (hosts.back() == 0) {  // another host's full log holds up only that host
      EXPECT_FALSE(last->is_finished());
    }

    woken.set_value();
    EXPECT_EQ(outcome(job[0], last), "done");
    EXPECT_EQ(outcome(job[sleeper], unread), "done");
    job.on_each_rank([&](int rank, Engine& engine) { expect_working_sum(job, rank, engine, "x"); });
  }
}

}  // namespace
}  // namespace perseus
