#include "tests/gpu/fixture.h"

#include <cstdlib>
#include <thread>

namespace perseus {

#define EXPECT_CUDA(call) EXPECT_EQ(call, CUDA_SUCCESS)

Plan gpu_plan(std::vector<int> host_of_rank, int lanes, GpuTransport transport) {
  Plan plan{"", std::move(host_of_rank), lanes};
  plan.gpu.transport = transport;
  plan.gpu.largest_buffer = plan.gpu.chunk_bytes = 32 << 10;
  order_launches(plan, true);
  return plan;
}

void order_launches(Plan& plan, bool implicitly) {
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", implicitly ? "1" : "0", true);
  plan.gpu.prepare_nccl = [implicitly] {
    return NcclEnvironment{{}, implicitly ? LaunchOrder::InForce : LaunchOrder::Unavailable};
  };
}

// The context is not left current, so that the engine cannot lean on it.
class Caller::Scope {
 public:
  explicit Scope(const Caller& caller) { EXPECT_CUDA(cuCtxPushCurrent(caller.context_)); }
  ~Scope() { EXPECT_CUDA(cuCtxPopCurrent(&popped_)); }

 private:
  CUcontext popped_;
};

Caller::Caller(int device) : device_(device) {
  EXPECT_CUDA(cuInit(0));
  EXPECT_CUDA(cuDevicePrimaryCtxRetain(&context_, device));
  const Scope scope(*this);
  stream_ = nullptr;  // the default stream, on every other device
  if (device % 2) {
    EXPECT_CUDA(cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, 0));
  }
}

Caller::~Caller() {
  if (stream_) cuStreamDestroy(stream_);
  cuDevicePrimaryCtxRelease(device_);
}

void Caller::keep_busy(std::chrono::microseconds time) {
  const Scope scope(*this);
  const auto sleep = [](void* count) {
    std::this_thread::sleep_for(std::chrono::microseconds(reinterpret_cast<intptr_t>(count)));
  };
  EXPECT_CUDA(cuLaunchHostFunc(stream_, sleep, reinterpret_cast<void*>(time.count())));
}

bool Caller::is_busy() const {
  const Scope scope(*this);
  return cuStreamQuery(stream_) == CUDA_ERROR_NOT_READY;
}

std::byte* Caller::upload(const void* content, size_t bytes, size_t offset) {
  if (bytes == 0) return nullptr;
  const Scope scope(*this);
  CUdeviceptr block;
  EXPECT_CUDA(cuMemAlloc(&block, offset + bytes));
  EXPECT_CUDA(cuMemcpyHtoDAsync(block + offset, content, bytes, stream_));
  return reinterpret_cast<std::byte*>(block + offset);
}

std::byte* Caller::clone(const std::byte* memory, size_t bytes) {
  if (bytes == 0) return nullptr;
  const Scope scope(*this);
  CUdeviceptr block;
  EXPECT_CUDA(cuMemAlloc(&block, bytes));
  EXPECT_CUDA(cuMemcpyDtoDAsync(block, cuda::address_of(memory), bytes, stream_));
  return reinterpret_cast<std::byte*>(block);
}

void Caller::synchronize() {
  while (is_busy()) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

void Caller::download(void* to, const std::byte* from, size_t bytes) {
  if (bytes > 0) stand_in_read(to, cuda::address_of(from), bytes);
}

void Caller::release(std::byte* memory, size_t offset) {
  if (memory) stand_in_release(cuda::address_of(memory) - offset);
}

Request Caller::on_gpu(Request request) {
  Segment& segment = request.segments.at(0);
  segment.in = segment.out = upload(segment.in, segment.count * size_of(request.type));
  request.gpu = place();
  return request;
}

void Caller::take(const Operation& operation, Floats& values) {
  std::byte* const memory = operation.request.segments.at(0).out;
  download(values.data(), memory, values.size() * sizeof(float));
  release(memory);
}

std::string outcome_on_gpu(Engine& engine, Caller& caller, Request request, Floats& values) {
  const OperationPtr operation = engine.submit(caller.on_gpu(std::move(request)), true);
  const std::string result = outcome(engine, operation);
  if (result == "done") Caller::take(*operation, values);
  return result;
}

void expect_working_gpu_sum(const Job& job, int rank, Engine& engine, Caller& caller) {
  Floats values(3, static_cast<float>(rank + 1));
  EXPECT_EQ(outcome_on_gpu(engine, caller, sum_of("working", values), values), "done");
  EXPECT_EQ(values, Floats(3, static_cast<float>(job.size() * (job.size() + 1) / 2)));
}

void open_all_lanes(const Job& job, int rank, Engine& engine, Caller& caller) {
  int opened = 0;
  do {
    expect_working_gpu_sum(job, rank, engine, caller);
  } while (++opened < engine.gpu_lanes(0));
}

testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << text << "' lacks '" << part << "'";
}

}  // namespace perseus
