#pragma once

#include <chrono>

#include "tests/harness/requests.h"
#include "tests/harness/sample.h"
#include "tests/stand_in/stand_in.h"

// Jobs whose ranks have a stand-in GPU each: rank i has device i.
namespace perseus {

// Every test must leave the stand-in with no complaint.
class GpuTest : public testing::Test {
 protected:
  void SetUp() override { stand_in_reset(); }
  void TearDown() override { EXPECT_STREQ(stand_in_take_violations(), ""); }
};

// With buffers so small that short tensors travel in many pieces.
Plan gpu_plan(std::vector<int> host_of_rank, int lanes,
              GpuTransport transport = GpuTransport::Nccl);

// Sets NCCL_LAUNCH_ORDER_IMPLICIT, and tells the plan. No job may be running.
void order_launches(Plan& plan, bool implicitly);

// A user of the GPU, as torch is: it has a stream of its own, and frees memory without waiting.
class Caller {
 public:
  explicit Caller(int device);
  ~Caller();

  GpuPlace place() const { return {device_, {reinterpret_cast<uintptr_t>(stream_)}}; }

  // Queues work that takes this long.
  void keep_busy(std::chrono::microseconds time);
  bool is_busy() const;

  // `offset` bytes into a block of its own. The stream writes `content` when it gets there.
  std::byte* upload(const void* content, size_t bytes, size_t offset = 0);
  // A copy that the stream makes when it gets there.
  std::byte* clone(const std::byte* memory, size_t bytes);
  void synchronize();
  // At once, whatever any stream has still to do.
  static void download(void* to, const std::byte* from, size_t bytes);
  static void release(std::byte* memory, size_t offset = 0);

  // The request, with a copy of its one tensor on the GPU. take() brings the result back.
  Request on_gpu(Request request);
  static void take(const Operation& operation, Floats& values);

 private:
  class Scope;

  const int device_;
  CUcontext context_;
  CUstream stream_;
};

// The outcome of an in-place request for `values`, made on the GPU.
std::string outcome_on_gpu(Engine& engine, Caller& caller, Request request, Floats& values);
void expect_working_gpu_sum(const Job& job, int rank, Engine& engine, Caller& caller);

// Of a plan that has its number of lanes given.
void open_all_lanes(const Job& job, int rank, Engine& engine, Caller& caller);

testing::AssertionResult contains(const std::string& text, const std::string& part);

}  // namespace perseus
