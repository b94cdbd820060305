#include "engine/engine.h"
#include "engine/execute.h"
#include "support/hash.h"

// Operations on GPU memory are agreed on and fused like any others. NCCL then needs them in one
// order on all ranks. So whatever takes a time of its own on each rank (setting up, allocating a
// gather's output, noticing an overflow) ends in a continuation: a ticket that all ranks post, and
// whose place in the log is where the work goes on.

namespace perseus {
namespace {

enum Purpose : uint64_t { kSetUp = 101, kAllocated, kResend };

uint64_t continuation_key(Purpose purpose, uint64_t number) {
  return std::max<uint64_t>(Hash(purpose).add(number).value(), Ticket::kEventCount);
}

std::vector<Mark> take_marks(const Operations& operations) {
  std::vector<Mark> marks;
  for (const OperationPtr& operation : operations) {
    for (Mark& mark : std::exchange(operation->ready, {})) marks.push_back(std::move(mark));
  }
  return marks;
}

}  // namespace

GpuHooks Engine::gpu_hooks() {
  const auto agree = [this](uint64_t number, std::function<void()> resume) {
    Lock lock(mutex_);
    continue_later(continuation_key(kResend, number), {{}, std::move(resume)});
  };
  const auto fail = [this](const std::exception& error) {
    await_diagnosis();
    fail_from(error);
  };
  const auto report_stall = [this] {
    Lock lock(mutex_);
    const Ticket stall{Ticket::kGpuStall, 0, Ticket::kImmediate};
    if (!drained_ && !health_.failed()) post(&stall, 1);
  };
  return {agree, fail, report_stall};
}

// The other ranks are told, so that they raise too.
std::vector<Mark> Engine::mark_ready(const Request& request) {
  try {
    return gpu_.mark_ready(*request.gpu);
  } catch (const std::exception& error) {
    Request refusal;
    refusal.kind = request.kind;
    refusal.name = request.name;
    refusal.refusal = std::string("raised: ") + error.what();
    submit(std::move(refusal));
    throw;
  }
}

void Engine::claim_gpu(int device) { gpu_.mark_ready({device, {}}); }

void Engine::schedule_on_gpu(Operations group) {
  if (!gpu_is_set_up_) {
    if (awaiting_gpu_.empty()) schedule_gpu_set_up();
    return awaiting_gpu_.push_back(std::move(group));
  }
  if (group.front()->request.kind != Kind::Allgather && gpu_.launcher()) {
    return launch(group, collective_of(topology_, group));
  }
  const auto collective = std::make_shared<Collective>(collective_of(topology_, group));
  Task task{std::move(group), [this, collective](Lane& lane, const Operations& operations) {
              Operation& first = *operations.front();
              if (collective->kind == Kind::Allgather) {
                allocate_gathered(*collective, topology_, lane, first.request);
                first.ready.push_back(gpu_.mark_allocation(*first.request.gpu));
              }
              if (!gpu_.launcher())
                gpu_.run_through_host(lane, *collective, take_marks(operations));
              return std::exception_ptr();
            }};
  if (gpu_.launcher()) {
    const uint64_t key = continuation_key(kAllocated, ++gpu_gather_count_);
    task.hand_over = [this, collective, key](const Operations& operations) {
      continue_later(key, {operations, [this, collective, operations] {
                             launch(operations, std::move(*collective));
                           }});
    };
  }
  tasks_.push(std::move(task));
}

void Engine::schedule_gpu_set_up() {
  Task task{{}, [this](Lane& lane, const Operations&) {
              gpu_.set_up(lane, options_.lanes, layout_.concurrency);
              return std::exception_ptr();
            }};
  task.hand_over = [this](const Operations&) {
    const auto resume = [this] {
      gpu_is_set_up_ = true;
      for (Operations& group : std::exchange(awaiting_gpu_, {})) schedule_on_gpu(std::move(group));
    };
    continue_later(continuation_key(kSetUp, 0), {{}, resume});
  };
  tasks_.push(std::move(task));
}

void Engine::schedule_stall_inquiry() {
  tasks_.push({{}, [this](Lane& lane, const Operations&) {
                 gpu_.examine_stall(lane);
                 return std::exception_ptr();
               }});
}

void Engine::launch(const Operations& operations, Collective collective) {
  const auto done = [this, operations](bool succeeded) {
    Lock lock(mutex_);
    --launched_;
    conclude(operations, succeeded ? nullptr : job_error());
  };
  if (gpu_.launcher()->push(std::move(collective), take_marks(operations), done)) {
    ++launched_;
  } else {
    conclude(operations, job_error());
  }
}

void Engine::continue_later(uint64_t key, Continuation continuation) {
  if (health_.failed()) return conclude(continuation.operations, job_error());
  continuations_.emplace(key, std::move(continuation));
  const Ticket ticket{key, 0, 0};
  post(&ticket, 1);
}

bool Engine::resume_continuation(uint64_t key) {
  if (continuations_.empty()) return false;
  const auto found = continuations_.extract(key);
  if (found) found.mapped().resume();
  return !found.empty();
}

// What has been launched is failed by the launcher, once the GPU has let go of it.
void Engine::fail_waiting_gpu_work() {
  for (const Operations& group : std::exchange(awaiting_gpu_, {})) conclude(group, job_error());
  for (const auto& [key, continuation] : std::exchange(continuations_, {})) {
    conclude(continuation.operations, job_error());
  }
  gpu_.notice_failure();
}

}  // namespace perseus
