// Each fault gives every rank an error that names the cause, and the job can be shut down.

#include "tests/gpu/fixture.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;

class GpuFailure : public GpuTest {
 protected:
  // Every rank's error from sums on all lanes, after `spoil` has run on rank 1.
  std::vector<std::string> errors(const std::function<void()>& spoil, bool after_set_up) {
    Job job(plan_);
    std::vector<std::string> found(job.size());
    job.on_each_rank([&](int rank, Engine& engine) {
      Caller caller(rank);
      if (after_set_up) open_all_lanes(job, rank, engine, caller);
      Floats values(80'000, 1);
      const Request request = caller.on_gpu(sum_of("x", values));
      while (caller.is_busy()) std::this_thread::yield();
      if (rank == 1) spoil();
      found[rank] = outcome(engine, request);
      Caller::release(request.segments[0].out);  // the stand-in notices any later use
    });
    return found;
  }

  void expect_everywhere(const char* option, long value, bool after_set_up,
                         const std::vector<std::string>& words) {
    const auto spoil = [&] { stand_in_set(1, option, value); };
    for (const std::string& error : errors(spoil, after_set_up)) {
      EXPECT_TRUE(starts_with(error, "broken: "));
      for (const std::string& word : words) EXPECT_TRUE(contains(error, word));
    }
  }

  void expect_no_communicators() { EXPECT_EQ(stand_in_count(-1, "communicators"), 0); }

  Plan plan_ = gpu_plan({0, 0, 1}, 4);
};

TEST_F(GpuFailure, AnNcclError) {
  for (long version : {21801, 22809}) {
    stand_in_set(-1, "nccl_version", version);
    expect_everywhere("fail_collective", 3, true, {"rank 1 on host h0", "NCCL error 6"});
    expect_no_communicators();
  }
}

TEST_F(GpuFailure, AnNcclErrorInAProcessSet) {
  {
    Job job(plan_);
    const Team team = job.add_set({1, 2});
    stand_in_set(1, "fail_collective", 1);
    job.on_each_rank([&](int rank, Engine& engine) {
      Caller caller(rank);
      Floats values(3);
      const Request sum = rank == 0 ? Request() : caller.on_gpu(in_set(team, sum_of("x", values)));
      EXPECT_TRUE(starts_with(outcome(engine, sum), "broken: rank 1 on host h0 failed: NCCL"));
    });
  }
  expect_no_communicators();
}

TEST_F(GpuFailure, ACollectiveThatHangs) {
  plan_.timeout = 1s;
  expect_everywhere("hang_collective", 2, true, {"NCCL has made no progress on ranks 0-2 for 1 s"});
  expect_no_communicators();
}

TEST_F(GpuFailure, ACallThatBlocks) {
  plan_.timeout = 1s;
  expect_everywhere("block_enqueue", 2, true, {"NCCL has made no progress"});
  expect_no_communicators();
}

TEST_F(GpuFailure, ARankWhoseGpuIsBusyForLongerThanTheTimeoutIsWaitedFor) {
  plan_.timeout = 1s;
  Job job(plan_);
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    open_all_lanes(job, rank, engine, caller);
    // The oldest operation is ready, but its resend is behind one that is not.
    Floats values(3, 30'001);
    Request request = sum_of("overflows", values);
    request.compress = Compress::Everywhere;
    caller.keep_busy(100ms);
    const OperationPtr resent = engine.submit(caller.on_gpu(request));
    if (rank == 2) caller.keep_busy(2500ms);
    expect_working_gpu_sum(job, rank, engine, caller);
    EXPECT_EQ(outcome(engine, resent), "done");
  });
}

TEST_F(GpuFailure, NcclCannotConnect) {
  expect_everywhere("fail_init", 1, false,
                    {"rank 1 on host h0", "while connecting", "PERSEUS_NCCL_NETWORK_INTERFACE"});
  stand_in_reset();  // lets go of the threads that the other ranks have left behind
}

TEST_F(GpuFailure, OutOfMemory) {
  for (GpuTransport transport : {GpuTransport::Nccl, GpuTransport::Cpu}) {
    plan_.gpu.transport = transport;
    stand_in_set(1, "memory_limit", 1 << 30);
    expect_everywhere("memory_limit", 100'000, false, {"rank 1 ", "cuda:1 is out of memory"});
  }
}

TEST_F(GpuFailure, AnOldNccl) {
  plan_.gpu.transport = GpuTransport::Automatic;
  expect_everywhere("nccl_version", 2708, false, {"rank 1 ", "NCCL 2.7.8", "needs NCCL 2.18.0"});
}

TEST_F(GpuFailure, RanksWithDifferentNccls) {
  stand_in_set(-1, "nccl_version", 22809);
  expect_everywhere("nccl_version", 22105, false,
                    {"rank 0 on host h0 has NCCL 2.28.9, but rank 1 on host h0 has NCCL 2.21.5"});
}

TEST_F(GpuFailure, NcclIsDemandedOfRanksThatShareAGpu) {
  for (const char* what : {"uuid", "pci_bus"}) {
    stand_in_reset();
    expect_everywhere(what, 0, false, {"TRANSPORT is nccl, but rank 1 on host h0 shares a GPU"});
  }
}

TEST_F(GpuFailure, AFaultInTheUsersOwnKernel) {
  for (GpuTransport transport : {GpuTransport::Nccl, GpuTransport::Cpu}) {
    stand_in_reset();
    Job job(gpu_plan({0, 0}, 4, transport));
    job.on_each_rank([&](int rank, Engine& engine) {
      Caller caller(rank);
      open_all_lanes(job, rank, engine, caller);
      Floats values(3);
      if (rank == 1) {
        caller.keep_busy(300ms);
        // A GPU that has faulted does not run what was launched before, but the stand-in would.
        stand_in_set(1, "hang_collective", 1);
      }
      const OperationPtr operation = engine.submit(caller.on_gpu(sum_of("x", values)));
      if (rank == 1) stand_in_set(1, "sticky_error", 1);
      const std::string error = outcome(engine, operation);
      EXPECT_TRUE(contains(error, "rank 1 on host h0 failed"));
      EXPECT_TRUE(contains(error, "illegal memory access"));
    });
  }
}

// These leave the job as it was.
TEST_F(GpuFailure, ARequestThatOneRankCannotMake) {
  Job job(gpu_plan({0, 0}, 4));
  const auto expect_refusal = [&](int rank, Engine& engine, const Request& request,
                                  const std::string& words) {
    try {
      EXPECT_TRUE(contains(outcome(engine, request), "rank 1: raised: " + words));
      EXPECT_EQ(rank, 0);
    } catch (const std::exception& error) {
      EXPECT_TRUE(starts_with(error.what(), words));
    }
  };
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    expect_working_gpu_sum(job, rank, engine, caller);
    Floats values(3);
    Request request = caller.on_gpu(sum_of("x", values));
    stand_in_set(rank, "capturing", rank);
    expect_refusal(rank, engine, request, "a collective cannot be captured");
    stand_in_set(rank, "capturing", 0);
    if (rank == 1) request.gpu.reset();
    EXPECT_TRUE(starts_with(outcome(engine, request), "mismatch: ranks disagree on the device"));
    expect_working_gpu_sum(job, rank, engine, caller);
  });
}

TEST_F(GpuFailure, AnOldDriver) {
  stand_in_set(-1, "driver_version", 11040);
  Job job(gpu_plan({0, 0}, 4));
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values(3);
    Request request = sum_of("x", values);
    if (rank == 0) {
      EXPECT_TRUE(contains(outcome(engine, request), "supports CUDA 11.4, and Perseus needs"));
    } else {
      request.gpu = GpuPlace{1, {0}};
      EXPECT_THROW(engine.submit(request), GpuError);
    }
    expect_working_sum(job, rank, engine, "on the host");
  });
}

TEST_F(GpuFailure, AnAbortThatHangsEndsTheProcess) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  plan_.gpu.abort_limit = 500ms;
  stand_in_set(1, "hang_abort", 1);
  const auto has_failed = [](int status) { return WIFEXITED(status) && WEXITSTATUS(status) != 0; };
  EXPECT_EXIT(errors([] { stand_in_set(1, "fail_collective", 1); }, true), has_failed,
              "ending the process.*rank 1 .*NCCL error");
}

}  // namespace
}  // namespace perseus
