// The host goes on while collectives are in the GPU's streams.

#include "tests/gpu/fixture.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;
using RunningAhead = GpuTest;

void order_after(Engine& engine, const OperationPtr& operation, const Caller& caller) {
  WaitOptions options;
  options.until = Operation::Stage::Queued;
  EXPECT_TRUE(engine.wait(operation, options));
  engine.order_after(operation, {caller.place()});
}

// Each value is a tensor of its own.
Request bucket_of(Caller& caller, Floats& values) {
  Request request = caller.on_gpu(gradient_of("bucket", values));
  std::byte* at = std::exchange(request.segments, {})[0].out;
  for (; request.segments.size() < values.size(); at += sizeof(float)) {
    request.segments.push_back({at, at, 1});
  }
  return request;
}

TEST_F(RunningAhead, ManyBucketsAreQueuedBeforeTheGpuHasRunOne) {
  Job job(gpu_plan({0, 0}, 2));
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    open_all_lanes(job, rank, engine, caller);
    const long waits = stand_in_count(rank, "host_waits");
    stand_in_set(rank, "hold_ms", 60'000);
    std::vector<std::byte*> copies;
    for (int i = 0; i < 40; ++i) {
      Floats values(5, i + rank);
      const OperationPtr operation = engine.submit(bucket_of(caller, values));
      order_after(engine, operation, caller);
      EXPECT_FALSE(operation->is_finished());
      copies.push_back(caller.clone(operation->request.segments[0].out, 5 * sizeof(float)));
    }
    EXPECT_EQ(stand_in_count(rank, "host_waits"), waits);
    stand_in_set(rank, "hold_ms", 0);
    engine.confirm();
    caller.synchronize();
    for (int i = 0; i < 40; ++i) {
      Floats values(5);
      Caller::download(values.data(), copies[i], 5 * sizeof(float));
      EXPECT_EQ(values, Floats(5, 2 * i + 1));
    }
  });
}

// The GPU reads a table when it gets there, so the launcher has to wait when they fill their ring.
TEST_F(RunningAhead, MoreTensorsThanTheTablesHold) {
  Plan plan = gpu_plan({0, 0}, 1);
  plan.gpu.parts_in_flight = 100;
  Job job(plan);
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    open_all_lanes(job, rank, engine, caller);
    stand_in_set(rank, "hold_ms", 50);
    std::vector<OperationPtr> operations;
    for (int i = 0; i < 10; ++i) {
      Floats values(45 - 4 * i, i + rank);
      operations.push_back(engine.submit(bucket_of(caller, values)));
    }
    order_after(engine, operations.back(), caller);
    stand_in_set(rank, "hold_ms", 0);
    for (int i = 0; i < 10; ++i) {
      Floats values(45 - 4 * i);
      EXPECT_EQ(outcome(engine, operations[i]), "done");
      Caller::take(*operations[i], values);
      EXPECT_TRUE(values == Floats(values.size(), 2 * i + 1)) << i;
    }
  });
}

TEST_F(RunningAhead, TheProgramMayCaptureAGraphMeanwhile) {
  Job job(gpu_plan({0, 0}, 1));
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    Floats values(3, 1);
    caller.keep_busy(50ms);
    const OperationPtr operation = engine.submit(bucket_of(caller, values));
    stand_in_set(rank, "capturing", 1);
    order_after(engine, operation, caller);
    EXPECT_EQ(outcome(engine, operation), "done");
  });
}

TEST_F(RunningAhead, NotPastAFlagThatTheHostHasToSee) {
  Job job(gpu_plan({0, 0}, 1));
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    for (const bool checks : {false, true}) {
      Floats values(3, 1);
      caller.keep_busy(50ms);
      Request request = bucket_of(caller, values);
      request.check_finite = checks;
      request.compress = checks ? Compress::Nowhere : Compress::Everywhere;
      const OperationPtr operation = engine.submit(request);
      order_after(engine, operation, caller);
      EXPECT_TRUE(operation->is_finished());
    }
  });
}

TEST_F(RunningAhead, TheCallerIsInterruptedBeforeItsStreamGoesOnWithTheRemains) {
  Plan plan = gpu_plan({0, 0}, 1);
  std::atomic<int> interruptions = 0;
  plan.gpu.interrupt = [&](const Failure& cause) {
    EXPECT_TRUE(contains(cause.text, "rank 1 on host h0 failed: NCCL error"));
    ++interruptions;
  };
  Job job(plan);
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    open_all_lanes(job, rank, engine, caller);
    stand_in_set(rank, "hold_ms", 60'000);
    stand_in_set(rank, "fail_collective", rank);
    Floats values(3, 1);
    const OperationPtr operation = engine.submit(bucket_of(caller, values));
    if (rank == 0) order_after(engine, operation, caller);
    EXPECT_EQ(outcome(engine, Request{}), "done");
    stand_in_set(rank, "hold_ms", 0);
    if (rank == 1) {
      EXPECT_TRUE(starts_with(outcome(engine, operation), "broken"));
      return;
    }
    caller.synchronize();
    EXPECT_EQ(interruptions, 1);
    EXPECT_THROW(engine.confirm(), JobError);
  });
  EXPECT_EQ(interruptions, 1);  // rank 1 has used nothing
}

class InProgramOrder : public GpuTest {
 protected:
  void on_each_rank(const std::function<void(int, Engine&, Caller&)>& body) {
    Plan plan = gpu_plan({0, 0, 1}, 2);
    plan.timeout = 1s;
    Job job(plan);
    job.on_each_rank([&](int rank, Engine& engine) {
      Caller caller(rank);
      open_all_lanes(job, rank, engine, caller);
      body(rank, engine, caller);
    });
  }

  Floats values_ = Floats(3, 1);
};

TEST_F(InProgramOrder, ABucketIsLaunchedBeforeTheOthersHaveComeAndWaitsForABusyRank) {
  on_each_rank([&](int rank, Engine& engine, Caller& caller) {
    Floats values(3, rank);
    const long before = stand_in_count(rank, "collectives");
    if (rank > 0) outcome(engine, Request{});
    if (rank == 2) std::this_thread::sleep_for(2500ms);
    const OperationPtr operation = engine.submit_in_order(bucket_of(caller, values));
    EXPECT_EQ(stand_in_count(rank, "collectives"), before + 1);
    if (rank == 0) outcome(engine, Request{});
    EXPECT_EQ(outcome(engine, operation), "done");
    Caller::take(*operation, values);
    EXPECT_EQ(values, Floats(3, 3));
  });
}

TEST_F(InProgramOrder, ItFollowsOperationsWithTicketsAndResendsOnlyWhatHasOverflowed) {
  on_each_rank([&](int rank, Engine& engine, Caller& caller) {
    for (int round = 0; round < 3; ++round) {
      Floats other(3, 30'001), values(30'000, 1);  // four pieces
      values[9'000] = values.back() = 30'001;
      std::this_thread::sleep_for(5ms * ((rank + round) % 3));
      Request earlier = caller.on_gpu(sum_of("earlier", other));
      Request request = caller.on_gpu(gradient_of("bucket " + std::to_string(round), values));
      earlier.compress = request.compress = Compress::Everywhere;
      const OperationPtr with_ticket = engine.submit(earlier);
      const OperationPtr first = engine.submit_in_order(request);
      EXPECT_EQ(outcome(engine, first), "done");
      EXPECT_EQ(first->overflowed, (std::vector<size_t>{1, 3}));
      const OperationPtr second = engine.resend(*first);
      EXPECT_EQ(outcome(engine, second), "done");
      EXPECT_TRUE(second->overflowed.empty());
      Floats expected(30'000, 3);
      expected[9'000] = expected.back() = 90'003;
      Caller::take(*second, values);
      EXPECT_TRUE(values == expected);
      EXPECT_EQ(outcome(engine, with_ticket), "done");
      Caller::take(*with_ticket, other);
      EXPECT_EQ(other, Floats(3, 90'003));
    }
  });
}

TEST_F(InProgramOrder, AnOperationThatRanksPutOnEitherSideOfItIsAMismatch) {
  on_each_rank([&](int rank, Engine& engine, Caller& caller) {
    OperationPtr other;
    if (rank == 0) other = engine.submit(caller.on_gpu(sum_of("other", values_)));
    const OperationPtr bucket = engine.submit_in_order(bucket_of(caller, values_));
    if (rank > 0) other = engine.submit(caller.on_gpu(sum_of("other", values_)));
    EXPECT_TRUE(contains(outcome(engine, other), "after bucket 1 of a fixed order"));
    EXPECT_EQ(outcome(engine, bucket), "done");
  });
}

TEST_F(InProgramOrder, AHangIsReportedThoughOneRankHasGoneFurther) {
  on_each_rank([&](int rank, Engine& engine, Caller& caller) {
    stand_in_set(rank, "hang_collective", rank == 1);
    const OperationPtr first = engine.submit_in_order(bucket_of(caller, values_));
    if (rank == 0) engine.submit_in_order(bucket_of(caller, values_));
    EXPECT_TRUE(contains(outcome(engine, first), "NCCL has made no progress"));
    EXPECT_EQ(engine.fault().value().kind, Failure::kStalled);
  });
}

TEST_F(InProgramOrder, ARankThatHasComeSinceItsWatchdogsLastTickIsNoStall) {
  on_each_rank([&](int rank, Engine& engine, Caller& caller) {
    Floats values(3, 1);
    const Request request = bucket_of(caller, values);
    if (rank == 2) {
      std::this_thread::sleep_for(500ms);
      caller.keep_busy(1s);
    }
    const OperationPtr operation = engine.submit_in_order(request);
    for (; rank == 2 && !operation->is_finished(); std::this_thread::sleep_for(5ms)) {
      engine.gpu().notice_failure();  // puts the tick off
    }
    EXPECT_EQ(outcome(engine, operation), "done");
    engine.shutdown();
    EXPECT_FALSE(engine.fault());
  });
}

TEST_F(InProgramOrder, ARankThatHasRunAheadToItsShutdownWaitsForASlowOne) {
  on_each_rank([&](int rank, Engine& engine, Caller& caller) {
    Floats values(3, 1);
    if (rank == 2) std::this_thread::sleep_for(200ms);
    const OperationPtr operation = engine.submit_in_order(bucket_of(caller, values));
    order_after(engine, operation, caller);
    engine.shutdown();
    EXPECT_EQ(outcome(engine, operation), "done");
  });
}

TEST_F(InProgramOrder, ARankThatLeavesInsteadIsNamed) {
  on_each_rank([&](int rank, Engine& engine, Caller& caller) {
    const OperationPtr operation =
        rank == 2 ? nullptr : engine.submit_in_order(bucket_of(caller, values_));
    EXPECT_EQ(outcome(engine, Request{}), "done");
    if (rank == 2) return engine.shutdown();
    EXPECT_TRUE(contains(outcome(engine, operation),
                         "rank 2 on host h1 has shut down or exited, in the middle of a step"));
  });
}

}  // namespace
}  // namespace perseus
