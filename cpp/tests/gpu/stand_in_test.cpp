// The stand-in's own rules, on which other tests rest. Nothing of the product is used here.
#include "tests/stand_in/stand_in.h"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/stand_in/half.h"
#include "tests/stand_in/nccl/official.h"

namespace stand_in {
namespace {

using namespace std::chrono_literals;

// Makes a device current on this thread, with a stream and an event.
class Gpu {
 public:
  explicit Gpu(int device) : device_(device) {
    CUcontext context;
    cuDevicePrimaryCtxRetain(&context, device);
    cuCtxPushCurrent(context);
    cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);
    cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
  }
  ~Gpu() {
    cuStreamSynchronize(stream);
    cuEventDestroy(event);
    cuStreamDestroy(stream);
    cuCtxPopCurrent(nullptr);
    cuDevicePrimaryCtxRelease(device_);
  }

  // Enqueues one piece of work, and records the event after it.
  void work() {
    const auto note = [](void* self) { ++static_cast<Gpu*>(self)->works_done; };
    cuLaunchHostFunc(stream, note, this);
    cuEventRecord(event, stream);
  }

  CUstream stream;
  CUevent event;
  std::atomic<int> works_done{0};

 private:
  const int device_;
};

// Runs body(rank, gpu, communicator) on a thread for each rank. Rank i has device i.
template <typename Body>
void on_ranks(int size, Body body) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      Gpu gpu(rank);
      ncclComm_t communicator;
      ASSERT_EQ(ncclCommInitRankConfig(&communicator, size, id, rank, nullptr), ncclSuccess);
      body(rank, gpu, communicator);
      cuStreamSynchronize(gpu.stream);
      ncclCommAbort(communicator);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

ncclComm_t communicator_of_one() {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclComm_t communicator;
  ncclCommInitRankConfig(&communicator, 1, id, 0, nullptr);
  return communicator;
}

ncclResult_t launch_empty(ncclComm_t communicator, const Gpu& gpu) {
  return ncclAllReduce(nullptr, nullptr, 0, ncclFloat32, ncclSum, communicator, gpu.stream);
}

bool was_violated(const char* words) { return std::strstr(stand_in_take_violations(), words); }

long total(const char* counter) { return stand_in_count(-1, counter); }

class StandIn : public testing::Test {
 protected:
  void SetUp() override {
    stand_in_reset();
    forget_variables();
    cuInit(0);
    stand_in_set(-1, "foreign_memory", 1);
  }
  void TearDown() override {
    forget_variables();
    EXPECT_STREQ(stand_in_take_violations(), "");
  }

  static void forget_variables() {
    unsetenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    unsetenv("NCCL_RUNTIME_CONNECT");
  }
};

TEST_F(StandIn, AnAverageScalesEachInputBeforeTheSum) {
  on_ranks(4, [](int rank, Gpu& gpu, ncclComm_t communicator) {
    unsigned short large = float_to_half(60'000);
    float inputs[4] = {1, 2, 3, 4.0f * rank}, own = 0;
    ncclAllReduce(&large, &large, 1, ncclFloat16, ncclAvg, communicator, gpu.stream);
    ncclReduceScatter(inputs, &own, 1, ncclFloat32, ncclAvg, communicator, gpu.stream);
    cuStreamSynchronize(gpu.stream);
    EXPECT_NEAR(half_to_float(large), 60'000, 32);
    EXPECT_EQ(own, rank == 3 ? 6 : rank + 1);
  });
  EXPECT_EQ(total("avg_collectives"), 8);
  EXPECT_EQ(total("in_place_collectives"), 4);
  EXPECT_EQ(total("reduce_scatters"), 4);
}

TEST_F(StandIn, FreeMemoryIsTheLimitLessWhatIsHeld) {
  const Gpu gpu(0);
  size_t before, after, all;
  CUdeviceptr block;
  cuMemGetInfo(&before, &all);
  EXPECT_EQ(all, size_t{80} << 30);
  stand_in_set(0, "memory_limit", all - 100);
  cuMemAlloc(&block, 1000);
  cuMemGetInfo(&after, &all);
  EXPECT_EQ(before - after, 1100u);
  cuMemFree(block);
}

TEST_F(StandIn, TheHostWaitsInTheDefaultStreamsPlace) {
  stand_in_set(-1, "lazy", 1);
  Gpu gpu(0);
  gpu.work();
  const Gpu other(1);
  EXPECT_EQ(cuStreamWaitEvent(nullptr, gpu.event, 0), CUDA_SUCCESS);
  EXPECT_EQ(gpu.works_done, 1);
  EXPECT_EQ(cuEventQuery(gpu.event), CUDA_SUCCESS);
  EXPECT_EQ(total("host_waits"), 0);
}

TEST_F(StandIn, AHeldDeviceRunsOnlyWhatTheHostWaitsFor) {
  Gpu gpu(0);
  stand_in_set(0, "hold_ms", 20'000);
  gpu.work();
  cuStreamWaitEvent(nullptr, gpu.event, 0);
  cuLaunchHostFunc(gpu.stream, [](void*) {}, nullptr);
  EXPECT_EQ(cuEventQuery(gpu.event), CUDA_ERROR_NOT_READY);
  std::this_thread::sleep_for(20ms);
  EXPECT_EQ(gpu.works_done, 0);
  EXPECT_EQ(total("host_waits"), 0);

  cuEventSynchronize(gpu.event);
  EXPECT_EQ(gpu.works_done, 1);
  EXPECT_EQ(cuStreamQuery(gpu.stream), CUDA_ERROR_NOT_READY);
  stand_in_set(0, "hold_ms", 0);
  while (cuStreamQuery(gpu.stream) != CUDA_SUCCESS) std::this_thread::yield();
  EXPECT_EQ(total("host_waits"), 1);
}

TEST_F(StandIn, LongPollingIsOneWait) {
  Gpu gpu(0);
  stand_in_set(0, "hold_ms", 30);
  gpu.work();
  const auto start = std::chrono::steady_clock::now();
  while (cuEventQuery(gpu.event) != CUDA_SUCCESS) std::this_thread::yield();
  EXPECT_GE(std::chrono::steady_clock::now() - start, 30ms);
  EXPECT_EQ(total("host_waits"), 1);
}

TEST_F(StandIn, APeerDoesNotReleaseAHeldDevice) {
  stand_in_set(-1, "lazy", 1);
  on_ranks(2, [](int rank, Gpu& gpu, ncclComm_t communicator) {
    if (rank == 1) stand_in_set(1, "hold_ms", 20'000);
    float value = 1;
    gpu.work();
    ncclAllReduce(&value, &value, 1, ncclFloat32, ncclSum, communicator, gpu.stream);
    if (rank == 1) {
      std::this_thread::sleep_for(50ms);
      EXPECT_EQ(gpu.works_done, 0);
      stand_in_set(1, "hold_ms", 0);
    }
    cuStreamSynchronize(gpu.stream);
    EXPECT_EQ(value, 2);
  });
}

TEST_F(StandIn, ImplicitOrderAllowsOneLaunchingThread) {
  for (const bool implicit : {false, true}) {
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", implicit ? "1" : "0", true);
    const Gpu gpu(0);
    const ncclComm_t first = communicator_of_one(), second = communicator_of_one();
    std::thread([&] { EXPECT_EQ(launch_empty(first, gpu), ncclSuccess); }).join();
    EXPECT_EQ(launch_empty(second, gpu), implicit ? ncclInvalidUsage : ncclSuccess);
    EXPECT_EQ(was_violated("two threads"), implicit);
    ncclCommAbort(first);
    EXPECT_EQ(launch_empty(second, gpu), ncclSuccess);
    ncclCommAbort(second);
  }
}

TEST_F(StandIn, SharedMemoryIsTakenBetweenHostsOrWhenConnectingAtOnce) {
  const auto expect_mib = [](double mib) {
    on_ranks(2, [=](int rank, Gpu&, ncclComm_t) {
      EXPECT_NEAR(stand_in_count(rank, "shm_bytes") / 1048576.0, mib, 0.01);
    });
    EXPECT_EQ(total("shm_bytes"), 0);
  };
  expect_mib(0);
  stand_in_set(1, "host", 1);
  expect_mib(32.6);
  stand_in_set(1, "host", 0);
  setenv("NCCL_RUNTIME_CONNECT", "0", true);
  expect_mib(32.6);
}

TEST_F(StandIn, AColdCommunicatorFailsOnceTheMemoryHasBeenTaken) {
  const Gpu gpu(0);
  const ncclComm_t warm = communicator_of_one(), cold = communicator_of_one();
  EXPECT_EQ(launch_empty(warm, gpu), ncclSuccess);
  EXPECT_EQ(total("cold_communicators"), 1);
  size_t free, all;
  cuMemGetInfo(&free, &all);
  EXPECT_GE(all - free, static_cast<size_t>(total("communicator_bytes")));
  stand_in_set(0, "memory_limit", all - free + 1000);
  EXPECT_EQ(launch_empty(warm, gpu), ncclSuccess);
  EXPECT_EQ(launch_empty(cold, gpu), ncclUnhandledCudaError);
  EXPECT_EQ(communicator_of_one(), nullptr);
  ncclCommAbort(warm);
  ncclCommAbort(cold);
  EXPECT_EQ(total("communicator_bytes") + total("cold_communicators"), 0);
}

TEST_F(StandIn, ConnectingAtOnceTakesAllDeviceMemoryAtOnce) {
  setenv("NCCL_RUNTIME_CONNECT", "0", true);
  on_ranks(1, [](int, Gpu& gpu, ncclComm_t communicator) {
    EXPECT_EQ(total("communicator_bytes"), 640 << 20);
    launch_empty(communicator, gpu);
    EXPECT_EQ(total("communicator_bytes"), 640 << 20);
  });
}

// For a small /dev/shm, in which the stand-in's own segments must leave room.
TEST_F(StandIn, EightRanksInOneHostTakeNoProxy) {
  on_ranks(8, [](int, Gpu& gpu, ncclComm_t communicator) {
    EXPECT_EQ(launch_empty(communicator, gpu), ncclSuccess);
    EXPECT_EQ(total("shm_bytes"), 0);
  });
}

// A busy machine can only make these take longer, so they set no upper limit.
class TimedStandIn : public StandIn {
 protected:
  void SetUp() override {
    StandIn::SetUp();
    stand_in_set(-1, "timed", 1);
  }

  std::chrono::nanoseconds elapsed() const { return std::chrono::steady_clock::now() - start_; }

 private:
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

TEST_F(TimedStandIn, KernelsOfTwoStreamsTakeTurnsAndMoveNothing) {
  stand_in_set(0, "memory_mb_per_s", 1);
  const Gpu first(0), second(0);
  std::vector<char> from(10'000, 1), to(10'000, 0);
  const auto address_of = [](auto& bytes) { return reinterpret_cast<CUdeviceptr>(bytes.data()); };
  stand_in_compute(0, first.stream, 30'000'000);
  cuMemcpyDtoDAsync(address_of(to), address_of(from), from.size(), second.stream);
  for (const Gpu* each : {&first, &second}) cuStreamSynchronize(each->stream);
  EXPECT_GE(elapsed(), 30ms + 20ms);
  EXPECT_EQ(to[0], 0);
}

TEST_F(TimedStandIn, ACollectiveWaitsForTheLastRank) {
  stand_in_set(-1, "link_latency_ns", 20'000'000);
  on_ranks(2, [&](int rank, Gpu& gpu, ncclComm_t communicator) {
    if (rank == 1) stand_in_compute(rank, gpu.stream, 30'000'000);
    launch_empty(communicator, gpu);
    cuStreamSynchronize(gpu.stream);
    EXPECT_GE(elapsed(), 30ms + 20ms);
  });
}

TEST_F(TimedStandIn, CommunicatorsShareTheLink) {
  stand_in_set(0, "link_mb_per_s", 1);
  stand_in_set(0, "pretended_size", 4);
  const Gpu lanes[] = {Gpu(0), Gpu(0)};
  const ncclComm_t communicators[] = {communicator_of_one(), communicator_of_one()};
  std::vector<char> bytes(20'000);
  for (int i : {0, 1}) {
    ncclAllReduce(bytes.data(), bytes.data(), bytes.size(), ncclInt8, ncclSum, communicators[i],
                  lanes[i].stream);
  }
  for (const Gpu& lane : lanes) cuStreamSynchronize(lane.stream);
  EXPECT_GE(elapsed(), 2 * 30ms);
  for (ncclComm_t each : communicators) ncclCommAbort(each);
}

TEST_F(TimedStandIn, TheHostRunsAheadOfTheDefaultStream) {
  std::mutex gate;
  std::unique_lock closed(gate);
  const Gpu gpu(0);
  const auto pass = [](void* mutex) { std::lock_guard lock(*static_cast<std::mutex*>(mutex)); };
  cuLaunchHostFunc(gpu.stream, pass, &gate);
  cuEventRecord(gpu.event, gpu.stream);
  cuStreamWaitEvent(nullptr, gpu.event, 0);
  EXPECT_EQ(cuStreamQuery(nullptr), CUDA_ERROR_NOT_READY);
  closed.unlock();
}

}  // namespace
}  // namespace stand_in
