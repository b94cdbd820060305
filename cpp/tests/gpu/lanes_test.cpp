// When lanes are opened, and how many.

#include "tests/gpu/fixture.h"

namespace perseus {
namespace {

constexpr uint64_t kMiB = 1 << 20;

class GpuLanes : public GpuTest {
 protected:
  static Plan by_default(std::vector<int> hosts, LaunchOrder order, uint64_t shared_mib = 1024) {
    Plan plan = gpu_plan(std::move(hosts), 4);
    plan.gpu.fits_lanes = true;
    order_launches(plan, order != LaunchOrder::Unavailable);
    plan.gpu.prepare_nccl = [=] { return NcclEnvironment{{}, order, shared_mib * kMiB}; };
    return plan;
  }

  // Rank 0's communicators after each of six sums.
  static std::string growth(const Plan& plan, bool of_gradients = true) {
    Job job(plan);
    std::string found;
    job.on_each_rank([&](int rank, Engine& engine) {
      Caller caller(rank);
      for (int i = 0; i < 6; ++i) {
        Floats values(3, 1);
        const Request request = of_gradients ? gradient_of("x", values) : sum_of("x", values);
        EXPECT_EQ(outcome_on_gpu(engine, caller, request, values), "done");
        EXPECT_EQ(values, Floats(3, job.size()));
        EXPECT_EQ(stand_in_count(rank, "cold_communicators"), 0);
        if (rank == 0) found += std::to_string(stand_in_count(0, "communicators"));
      }
    });
    return found;
  }
};

TEST_F(GpuLanes, OneInsideAHostAndUpToFourBetweenHosts) {
  EXPECT_EQ(growth(by_default({0, 0}, LaunchOrder::Available)), "111111");
  EXPECT_EQ(growth(by_default({0, 1}, LaunchOrder::Available)), "123444");
}

TEST_F(GpuLanes, NoneThatWouldGainNothing) {
  EXPECT_EQ(growth(by_default({0, 1}, LaunchOrder::Unavailable)), "111111");
  EXPECT_EQ(growth(by_default({0, 1}, LaunchOrder::Available), false), "111111");
}

TEST_F(GpuLanes, TheyLeaveHalfOfTheFreeSharedMemory) {
  EXPECT_EQ(growth(by_default({0, 0, 1}, LaunchOrder::Available, 300)), "122222");
  EXPECT_EQ(growth(by_default({0, 0, 1}, LaunchOrder::Available, 64)), "111111");
}

TEST_F(GpuLanes, NoFurtherOneIfAnyGpuIsNearlyFull) {
  stand_in_set(1, "memory_limit", 1500 * kMiB);
  EXPECT_EQ(growth(by_default({0, 1}, LaunchOrder::Available)), "111111");
}

TEST_F(GpuLanes, AChosenNumberIsObeyed) {
  Plan plan = by_default({0, 0}, LaunchOrder::Unavailable, 0);
  plan.gpu.fits_lanes = false;
  plan.lanes = 3;
  EXPECT_EQ(growth(plan, false), "123333");
}

TEST_F(GpuLanes, LaunchOrderIsAskedForOnlyWithSeveral) {
  for (const int last_host : {0, 1}) {
    Plan plan = by_default({0, last_host}, LaunchOrder::Available);
    std::atomic<int> asked = 0;
    plan.gpu.before_connecting = [&](bool orders_launches) { asked += orders_launches; };
    growth(plan);
    EXPECT_EQ(asked, 2 * last_host);
  }
}

}  // namespace
}  // namespace perseus
