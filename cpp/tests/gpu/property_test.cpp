// The host's random operations, on random GPU jobs. Inputs arrive late on the caller's stream, and
// a tensor is read and freed the moment that its operation is done, or by a stream that is ordered
// after it.

#include "tests/gpu/fixture.h"

namespace perseus {
namespace {

constexpr int kRounds = 2;
constexpr size_t kSamplesInRound = 20;

// A request's tensors, moved to the GPU.
class Moved {
 public:
  Moved(Request& request, Tensors::Memory& memory, Caller& caller, Dice& dice) : host_(memory) {
    if (dice.one_in(3)) caller.keep_busy(std::chrono::microseconds(dice.below(2000)));
    offset_ = dice.one_in(3) ? size_of(request.type) * dice.below(4) : 0;
    in_ = caller.upload(host_.in.data(), host_.in.size(), offset_);
    out_ = caller.upload(host_.out.data(), host_.out.size(), offset_);
    for (Segment& segment : request.segments) {
      const bool in_place = segment.in == segment.out;
      if (segment.out) segment.out = out_ + (segment.out - host_.out.data());
      if (segment.in) segment.in = in_place ? segment.out : in_ + (segment.in - host_.in.data());
    }
    request.gpu = caller.place();
    if (!request.allocate) return;
    // The block's last user is not through with it yet.
    request.allocate = [this, &caller, on_host = request.allocate](const auto& rows) {
      on_host(rows);
      caller.keep_busy(std::chrono::microseconds(500));
      return out_ = caller.upload(host_.out.data(), host_.out.size(), offset_);
    };
  }

  // The operation may still be running.
  void take_in_stream(Caller& caller) {
    copy_of_out_ = caller.clone(out_, host_.out.size());
    caller.synchronize();
  }

  void bring_back() {
    if (!host_.out.empty())
      Caller::download(host_.out.data(), copy_of_out_ ? copy_of_out_ : out_, host_.out.size());
    Caller::release(copy_of_out_);
    Caller::download(host_.in.data(), in_, host_.in.size());
    Caller::release(in_, offset_);
    Caller::release(out_, offset_);
  }

 private:
  Tensors::Memory& host_;
  size_t offset_;
  std::byte* in_;
  std::byte* out_;
  std::byte* copy_of_out_ = nullptr;
};

// Each seed has another mix of these, and the first few have every one.
Plan plan_for(int seed, Dice& dice) {
  const std::vector<int> layouts[] = {{0, 0},    {0, 0, 0},    {0, 0, 1, 1}, {0, 1},
                                      {0, 1, 0}, {0, 0, 0, 0}, {0, 1, 1, 2}, {0, 1, 0, 1, 1}};
  constexpr int kLanes[] = {4, 12, 1};
  Plan plan = gpu_plan(layouts[seed % 8], kLanes[seed % 3],
                       seed % 5 == 3 ? GpuTransport::Cpu : GpuTransport::Nccl);
  plan.two_level = plan.gpu.two_level = !dice.one_in(4);
  plan.fusion_bytes = dice.pick<size_t>({0, 48 << 10, 16 << 20});
  plan.cores = {dice.pick({1, 48})};
  order_launches(plan, !dice.one_in(3));
  stand_in_set(-1, "seed", seed);
  stand_in_set(-1, "lazy", seed % 2);
  stand_in_set(-1, "collective_slots", dice.pick({1, 1, 2, 4}));
  stand_in_set(-1, "nonblocking", dice.one_in(5));
  if (dice.one_in(4)) stand_in_set(-1, "nccl_version", 21801);
  return plan;
}

// Named operations go in an order of the rank's own. Every seventh tensor stays on the host. With a
// second GPU, every third is on that, and on rank 0 every second too.
void play(const std::vector<Sample>& samples, int rank, Engine& engine, std::deque<Caller>& callers,
          Dice& dice) {
  const auto caller_of = [&](size_t tensor) -> Caller& {
    return tensor % 3 == 2 || (rank == 0 && tensor % 2) ? callers.back() : callers.front();
  };
  std::vector<size_t> order;
  for (size_t i = 0; i < samples.size(); ++i) {
    if (!samples[i].is_for(rank)) continue;
    const size_t at = samples[i].is_named() ? dice.below(order.size() + 1) : order.size();
    order.insert(order.begin() + at, i);
  }
  std::vector<Sample::Memory> memory(samples.size());
  std::vector<std::list<Moved>> moved(samples.size());
  std::vector<OperationPtr> operations(samples.size());
  for (size_t i : order) {
    if (dice.one_in(10)) std::this_thread::sleep_for(std::chrono::microseconds(dice.below(3000)));
    Request request = samples[i].request_for(rank, memory[i]);
    for (size_t j = 0; j < memory[i].size(); ++j) {
      if ((i + j) % 7 == 6) continue;
      moved[i].emplace_back(request.is_group ? request.members[j] : request, memory[i][j],
                            caller_of(i + j), dice);
    }
    operations[i] = engine.submit(std::move(request));
  }
  for (size_t i : order) {
    if (callers.size() == 1 && dice.one_in(2)) {
      WaitOptions options;
      options.until = Operation::Stage::Queued;
      EXPECT_TRUE(engine.wait(operations[i], options));
      engine.order_after(operations[i], {callers[0].place()});
      for (Moved& each : moved[i]) each.take_in_stream(callers[0]);
    }
    EXPECT_EQ(outcome(engine, operations[i]), "done");
    for (Moved& each : moved[i]) each.bring_back();
    samples[i].expect_result(rank, memory[i], *operations[i]);
  }
}

Request joining_on_gpu(Caller& caller) {
  Request request = joining();
  request.fillers = [&caller, on_host = request.fillers](DType type, ReduceOp op, size_t count,
                                                         bool on_gpu) {
    const Filler filler = on_host(type, op, count, false);
    if (!on_gpu) return filler;
    caller.keep_busy(std::chrono::microseconds(500));
    std::byte* const memory = caller.upload(filler.memory.get(), count * size_of(type));
    return Filler{{memory, [](std::byte* block) { Caller::release(block); }}, caller.place()};
  };
  return request;
}

class GpuProperty : public GpuTest, public testing::WithParamInterface<int> {};

INSTANTIATE_TEST_SUITE_P(, GpuProperty, testing::Range(0, seed_count() * 2 / 3));

TEST_P(GpuProperty, EveryRankGetsWhatTheReferenceComputes) {
  Dice dice(GetParam());
  const Plan plan = plan_for(GetParam(), dice);
  Job job(plan);
  const Teams teams(job, 2, dice);
  std::vector<std::vector<Sample>> rounds(kRounds);
  for (std::vector<Sample>& samples : rounds) {
    for (size_t i = 0; i < kSamplesInRound; ++i) {
      const size_t buffer = plan.gpu.largest_buffer;
      const size_t bytes = dice.pick<size_t>(
          {0, 8, dice.below(100), dice.below(5000), buffer / 2, buffer, dice.below(5 * buffer)});
      samples.emplace_back(dice.one_in(4) ? "" : "t" + std::to_string(i), teams.pick(dice), bytes,
                           dice);
    }
  }
  const std::vector<Sample> uneven = uneven_samples(job, teams, 2 * plan.gpu.largest_buffer, dice);
  job.on_each_rank([&](int rank, Engine& engine) {
    std::deque<Caller> callers;
    Caller& caller = callers.emplace_back(rank);
    if (GetParam() % 3 == 0 && job.size() <= 4) callers.emplace_back(rank + 4);
    Dice own(1000 * GetParam() + rank);
    expect_working_gpu_sum(job, rank, engine, caller);
    const long synchronizations = stand_in_count(rank, "device_synchronizations");
    for (const std::vector<Sample>& samples : rounds) play(samples, rank, engine, callers, own);
    play(uneven, rank, engine, callers, own);
    EXPECT_EQ(outcome(engine, joining_on_gpu(caller)), "done");
    EXPECT_EQ(stand_in_count(rank, "device_synchronizations"), synchronizations);

    // Freeing a set's memory waits for the whole device, where this sum may be spinning.
    Floats values(3, 1);
    caller.keep_busy(std::chrono::milliseconds(own.below(20)));
    const OperationPtr sum = engine.submit(caller.on_gpu(sum_of("", values)));
    teams.remove_sets(engine);
    EXPECT_EQ(outcome(engine, sum), "done");
    Caller::take(*sum, values);
    EXPECT_EQ(values, Floats(3, job.size()));
  });
}

}  // namespace
}  // namespace perseus
