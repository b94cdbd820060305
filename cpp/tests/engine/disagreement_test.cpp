#include "tests/harness/requests.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;

class Disagreement : public testing::TestWithParam<Plan> {};

INSTANTIATE_TEST_SUITE_P(, Disagreement,
                         testing::Values(Plan{"OneHost", {0, 0, 0}, 4, true, {12}},
                                         Plan{"OneCrowdedHost", {0, 0, 0}, 1},
                                         Plan{"TwoLevels", {0, 1, 1}},
                                         Plan{"Flat", {0, 1, 2}, 2, false}),
                         testing::PrintToStringParamName());

TEST_P(Disagreement, AMismatchIsExplainedAndTheJobGoesOn) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values(rank == 2 ? 3 : 2, 1);
    EXPECT_EQ(outcome(engine, sum_of("x", values)),
              "mismatch: ranks disagree on the shape of 'x':\n"
              "  ranks 0-1: allreduce (Sum) of float32 [2]\n"
              "  rank 2: allreduce (Sum) of float32 [3]");
    EXPECT_EQ(values, Floats(values.size(), 1));
    expect_working_sum(job, rank, engine, "x");
  });
}

TEST_P(Disagreement, TheCompressedTypeIsNamed) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values{1};
    Request request = sum_of("x", values);
    request.compress = Compress::Everywhere;
    if (rank == 2) request.compressed_type = DType::BFloat16;
    EXPECT_EQ(outcome(engine, request),
              "mismatch: ranks disagree on the compression of 'x':\n"
              "  ranks 0-1: allreduce (Sum) of float32 [1] compressed\n"
              "  rank 2: allreduce (Sum) of float32 [1] compressed (BF16)");
  });
}

// Twice, since the turn of one of them may fall on lane 0 anyway.
TEST_P(Disagreement, RanksThatAskForDifferentLanesMeetOnOneToExplainIt) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values{1};
    Request request = sum_of("x", values);
    if (rank == 2) request.lanes = 1;
    for (int turn = 0; turn < 2; ++turn) {
      EXPECT_EQ(outcome(engine, request),
                "mismatch: ranks disagree on 'x':\n"
                "  ranks 0-1: allreduce (Sum) of float32 [1]\n"
                "  rank 2: allreduce (Sum) of float32 [1]; lanes: 1");
    }
  });
}

TEST_P(Disagreement, ARefusalFailsOneUseOfItsName) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values{1};
    Request request = sum_of("x", values);
    if (rank == 1) {
      request.refusal = "a sparse tensor";
      engine.submit(request);
    } else {
      EXPECT_NE(outcome(engine, request).find("rank 1: a sparse tensor"), std::string::npos);
    }
    expect_working_sum(job, rank, engine, "x");
  });
}

TEST_P(Disagreement, UsesOfANamePairInOrderAroundARefusalAndAMismatch) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    if (rank == 2) std::this_thread::sleep_for(20ms);
    std::vector<Floats> values{{1}, {2}, {3}, Floats(rank + 1), {5}};
    Operations operations;
    for (Floats& each : values) {
      Request request = sum_of("x", each);
      if (rank == 1 && operations.size() == 1) request.refusal = "a sparse tensor";
      operations.push_back(engine.submit(request));
    }
    for (int use : {4, 2, 0}) {
      EXPECT_EQ(outcome(engine, operations[use]), "done");
      EXPECT_EQ(values[use][0], 3 * (use + 1));
    }
    for (int use : {1, 3}) EXPECT_TRUE(starts_with(outcome(engine, operations[use]), "mismatch: "));
  });
}

TEST_P(Disagreement, OneNameForDifferentOperationsIsAMismatch) {
  Job job(GetParam());
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values{1};
    const Request request = rank == 0 ? allgather_calling("x", [] {}) : sum_of("x", values);
    EXPECT_TRUE(starts_with(outcome(engine, request), "mismatch: ranks disagree on 'x'"));
    expect_working_sum(job, rank, engine, "x");
  });
}

// Rank 0 waits for `name` and rank 1 for another operation, until both time out.
void expect_timeout_then_recovery(const std::string& name) {
  Plan plan{"", {0, 0}};
  plan.timeout = 1s;
  Job job(plan);
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values{1};
    const std::string result = outcome(engine, sum_of(rank == 0 ? name : "other", values));
    const std::string expected = "rank " + std::to_string(1 - rank) + ": never submitted it";
    EXPECT_NE(result.find(expected), std::string::npos) << result;
    expect_working_sum(job, rank, engine, name);
  });
}

TEST(Stall, RanksThatWaitForDifferentNamesTimeOut) { expect_timeout_then_recovery("x"); }

TEST(Stall, UnnamedOperationsAreInStepAfterATimeout) { expect_timeout_then_recovery(""); }

}  // namespace
}  // namespace perseus
