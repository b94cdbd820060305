// What is launched for a bucket, and what it waits for.

#include "tests/gpu/fixture.h"

namespace perseus {
namespace {

using namespace std::chrono_literals;
using GpuTraffic = GpuTest;

struct Cost {
  long kernels;
  long collectives;
  long bytes;

  static Cost so_far(int rank) {
    return {stand_in_count(rank, "kernel_launches"), stand_in_count(rank, "collectives"),
            stand_in_count(rank, "collective_bytes")};
  }
  std::vector<long> since(const Cost& before) const {
    return {kernels - before.kernels, collectives - before.collectives, bytes - before.bytes};
  }
};

// Rank 0's kernels, collectives and bytes for each of some buckets of 100 tensors of 32 values.
std::vector<std::vector<long>> costs(const Plan& plan, Compress compress, const Floats& values) {
  Job job(plan);
  std::vector<std::vector<long>> found;
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    open_all_lanes(job, rank, engine, caller);
    for (float value : values) {
      Floats bucket(3200, value);
      Request request = caller.on_gpu(gradient_of("bucket", bucket));
      request.compress = compress;
      request.check_finite = true;
      std::byte* const memory = std::exchange(request.segments, {})[0].out;
      for (std::byte* at = memory; request.segments.size() < 100; at += 32 * sizeof(float)) {
        request.segments.push_back({at, at, 32});
      }
      const Cost before = Cost::so_far(rank);
      const OperationPtr operation = engine.submit(request);
      EXPECT_EQ(outcome(engine, operation), "done");
      if (rank == 0) found.push_back(Cost::so_far(rank).since(before));
      Caller::take(*operation, bucket);
      EXPECT_EQ(bucket, Floats(3200, value * job.size()));
    }
  });
  return found;
}

const std::vector<long> kInFull = {2, 1, 12800};
const std::vector<long> kHalved = {3, 1, 6400};  // with the scan for an overflow
const std::vector<long> kResent = {5, 2, 19200};

TEST_F(GpuTraffic, ABucketIsOneLaunchEachWay) {
  const Plan one_host = gpu_plan({0, 0}, 1);
  EXPECT_EQ(costs(one_host, Compress::Nowhere, {1})[0], kInFull);
  EXPECT_EQ(costs(one_host, Compress::BetweenHosts, {1})[0], kInFull);
  EXPECT_EQ(costs(one_host, Compress::Everywhere, {1})[0], kHalved);
  EXPECT_EQ(costs(gpu_plan({0, 0, 1, 1}, 1), Compress::BetweenHosts, {1})[0], kHalved);
}

TEST_F(GpuTraffic, InTwoLevelsEachRankCarriesItsShare) {
  Plan plan = gpu_plan({0, 0, 1, 1}, 2);
  plan.gpu.two_level = true;
  EXPECT_EQ(costs(plan, Compress::Nowhere, {1})[0], (std::vector<long>{2, 3, 12800 + 2 * 6400}));
  EXPECT_EQ(costs(plan, Compress::BetweenHosts, {1})[0], (std::vector<long>{4, 3, 12800 + 6400}));
  EXPECT_EQ(costs(plan, Compress::Everywhere, {1})[0], (std::vector<long>{3, 3, 6400 + 6400}));
}

TEST_F(GpuTraffic, ABucketThatKeepsOverflowingSkipsTheFirstAttemptForAWhile) {
  constexpr float kBig = 40'001;
  EXPECT_EQ(costs(gpu_plan({0, 0}, 2), Compress::Everywhere, {kBig, kBig, kBig, 1, kBig, 1}),
            (std::vector{kResent, kResent, kInFull, kHalved, kResent, kHalved}));
}

// The mean of 2, 4, 6 and 8, on which no rounding tells.
std::vector<long> cost_of_native_mean(Kind kind, DType type, size_t tensors) {
  constexpr size_t kCount = 128;
  stand_in_reset();
  Job job(gpu_plan({0, 0, 0, 0}, 1));
  std::vector<long> found;
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    open_all_lanes(job, rank, engine, caller);
    const auto own = reference::encode(type, std::vector<double>(kCount, 2 * rank + 2));
    std::byte* const memory = caller.upload(own.data(), own.size());
    const size_t share = own.size() / tensors;
    Request request;
    request.kind = kind;
    request.type = type;
    request.average = request.is_native = true;
    request.gpu = caller.place();
    for (size_t i = 0; i < tensors; ++i) {
      const bool has_output = kind == Kind::Allreduce || i == static_cast<size_t>(rank);
      std::byte* const at = memory + i * share;
      request.segments.push_back({at, has_output ? at : nullptr, kCount / tensors});
    }
    const Cost before = Cost::so_far(rank);
    EXPECT_EQ(outcome(engine, request), "done");
    if (rank == 0) found = Cost::so_far(rank).since(before);
    reference::Bytes result(share);
    Caller::download(result.data(), memory + rank % tensors * share, share);
    EXPECT_EQ(result, reference::encode(type, std::vector<double>(kCount / tensors, 5)));
  });
  found.push_back(stand_in_count(0, "avg_collectives"));
  found.push_back(stand_in_count(0, "reduce_scatters"));
  EXPECT_STREQ(stand_in_take_violations(), "");
  return found;
}

TEST_F(GpuTraffic, WhatNeedsNoConversionGoesToNcclAsItIs) {
  using Longs = std::vector<long>;
  EXPECT_EQ(cost_of_native_mean(Kind::Allreduce, DType::Float32, 1), (Longs{0, 1, 512, 1, 0}));
  EXPECT_EQ(cost_of_native_mean(Kind::Allreduce, DType::BFloat16, 1), (Longs{0, 1, 256, 1, 0}));
  EXPECT_EQ(cost_of_native_mean(Kind::Allreduce, DType::Float16, 4), (Longs{2, 1, 256, 0, 0}));
  EXPECT_EQ(cost_of_native_mean(Kind::ReduceScatter, DType::BFloat16, 4), (Longs{0, 1, 256, 1, 1}));
}

// All three are known by a count from 0, which must not make them known by one key.
TEST_F(GpuTraffic, ResendsGathersAndUnnamedOperationsKeepApart) {
  Job job(gpu_plan({0, 0}, 4));
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    Floats values(1, 40'001);
    std::vector<OperationPtr> sums, gathers;
    for (int i = 0; i < 130; ++i) {
      Request sum = caller.on_gpu(sum_of("", values));
      sum.compress = Compress::Everywhere;
      sum.is_gradient = true;
      sums.push_back(engine.submit(sum));
      Request gather = allgather_calling("", [] {});
      gather.shape = {0};
      gather.gpu = caller.place();
      gathers.push_back(engine.submit(gather));
    }
    for (const OperationPtr& gather : gathers) ASSERT_EQ(outcome(engine, gather), "done");
    for (const OperationPtr& sum : sums) {
      ASSERT_EQ(outcome(engine, sum), "done");
      Caller::take(*sum, values);
      EXPECT_EQ(values[0], 80'002);
    }
  });
}

TEST_F(GpuTraffic, TwoNetworksAreNamedOnlyBetweenHosts) {
  const auto ib_and_socket = [](Plan plan, bool two_networks) {
    stand_in_reset();
    plan.gpu.two_networks = two_networks;
    Job job(plan);
    job.on_each_rank([&](int rank, Engine& engine) {
      Caller caller(rank);
      open_all_lanes(job, rank, engine, caller);
    });
    EXPECT_STREQ(stand_in_take_violations(), "");
    return std::pair(stand_in_count(1, "net_ib"), stand_in_count(1, "net_socket"));
  };
  EXPECT_EQ(ib_and_socket(gpu_plan({0, 1}, 3), true), std::pair(2L, 1L));
  EXPECT_EQ(ib_and_socket(gpu_plan({0, 1}, 1), true), std::pair(1L, 0L));
  EXPECT_EQ(ib_and_socket(gpu_plan({0, 1}, 3), false), std::pair(0L, 0L));
  EXPECT_EQ(ib_and_socket(gpu_plan({0, 0}, 3), true), std::pair(0L, 0L));
  Plan two_levels = gpu_plan({0, 0, 1, 1}, 2);
  two_levels.gpu.two_level = true;
  EXPECT_EQ(ib_and_socket(two_levels, true), std::pair(2L, 1L));  // lane 0 has one for all ranks
}

TEST_F(GpuTraffic, TheLastLaneTakesSocketsAndARequestForFewerLanesAvoidsIt) {
  Plan plan = gpu_plan({0, 1}, 3);
  plan.gpu.two_networks = true;
  Job job(plan);
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller caller(rank);
    open_all_lanes(job, rank, engine, caller);
  });
  const auto pieces_on_sockets = [&](int lanes) {
    const long before = stand_in_count(1, "socket_collectives");
    job.on_each_rank([&](int rank, Engine& engine) {
      Caller caller(rank);
      Floats values(20'000, 1);  // three pieces
      Request request = sum_of("x", values);
      request.lanes = lanes;
      EXPECT_EQ(outcome_on_gpu(engine, caller, request, values), "done");
      EXPECT_TRUE(values == Floats(20'000, 2));
    });
    return stand_in_count(1, "socket_collectives") - before;
  };
  EXPECT_EQ(pieces_on_sockets(kAllLanes), 1);
  EXPECT_EQ(pieces_on_sockets(2), 0);
}

// A host's sum is 257 * 1024, which BF16 rounds to 256 * 1024 and FP16 would have sent again.
TEST_F(GpuTraffic, BF16TravelsOnEveryRoute) {
  Plan two_levels = gpu_plan({0, 0, 1, 1}, 1);
  two_levels.gpu.two_level = true;
  for (const Plan& plan :
       {gpu_plan({0, 1}, 1), two_levels, gpu_plan({0, 1}, 1, GpuTransport::Cpu)}) {
    Job job(plan);
    job.on_each_rank([&](int rank, Engine& engine) {
      Caller caller(rank);
      Floats values(100, 257 * 1024 * 2 / job.size());
      Request request = sum_of("x", values);
      request.compress = Compress::BetweenHosts;
      request.compressed_type = DType::BFloat16;
      EXPECT_EQ(outcome_on_gpu(engine, caller, request, values), "done");
      EXPECT_EQ(values, Floats(100, 512 * 1024));
    });
  }
}

class EachRoute : public GpuTest, public testing::WithParamInterface<GpuTransport> {};

INSTANTIATE_TEST_SUITE_P(, EachRoute, testing::Values(GpuTransport::Nccl, GpuTransport::Cpu));

TEST_P(EachRoute, ACollectiveFollowsEveryStreamThatItIsGivenAndNoOther) {
  Job job(gpu_plan({0, 0}, 4, GetParam()));
  job.on_each_rank([&](int rank, Engine& engine) {
    Caller idle(2 * rank + 1), producer(2 * rank + 1), other(2 * rank + 1);
    open_all_lanes(job, rank, engine, idle);
    other.keep_busy(1s);
    producer.keep_busy(30ms);
    Floats values(100, 1);
    Request request = producer.on_gpu(sum_of("x", values));
    request.gpu->streams.insert(request.gpu->streams.begin(), idle.place().streams[0]);
    const OperationPtr operation = engine.submit(request);
    producer.keep_busy(1s);
    EXPECT_EQ(outcome(engine, operation), "done");
    EXPECT_TRUE(other.is_busy() && producer.is_busy());
    Caller::take(*operation, values);
    EXPECT_EQ(values, Floats(100, 2));
  });
}

TEST_P(EachRoute, ATensorUnderSeveralNamesIsReducedInTurn) {
  for (size_t fusion_bytes : {0, 1 << 20}) {
    Plan plan = gpu_plan({0, 0, 0}, 4, GetParam());
    plan.fusion_bytes = fusion_bytes;
    plan.cores = {48};
    Job job(plan);
    job.on_each_rank([&](int rank, Engine& engine) {
      Caller caller(rank);
      Floats values(8192, static_cast<float>(rank));
      Request request = caller.on_gpu(sum_of("", values));
      std::vector<OperationPtr> operations;
      for (int i = 0; i < 4; ++i) operations.push_back(engine.submit(request));
      for (const OperationPtr& each : operations) EXPECT_EQ(outcome(engine, each), "done");
      Caller::take(*operations[0], values);
      EXPECT_EQ(values, Floats(8192, 81));
    });
  }
}

TEST_P(EachRoute, AShutdownCompletesWhatWasAgreedOnAndFreesEverything) {
  {
    Job job(gpu_plan({0, 0, 1}, 4, GetParam()));
    job.on_each_rank([&](int rank, Engine& engine) {
      Caller caller(rank);
      caller.keep_busy(50ms);
      Floats values(20'000, 30'001);
      Request request = caller.on_gpu(sum_of("overflows", values));
      request.compress = Compress::Everywhere;
      const OperationPtr operation = engine.submit(request);
      EXPECT_EQ(outcome(engine, Request{}), "done");
      engine.shutdown();
      EXPECT_EQ(outcome(engine, operation), "done");
      Caller::take(*operation, values);
      EXPECT_EQ(values, Floats(20'000, 90'003));
    });
  }
  for (const char* kind : {"allocations", "streams", "events", "communicators", "contexts"}) {
    EXPECT_EQ(stand_in_count(-1, kind), 0) << kind;
  }
}

}  // namespace
}  // namespace perseus
