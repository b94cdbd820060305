// Random jobs with random work. A seed fixes everything but the timing of the threads, and is the
// end of its test's name.

#include "tests/harness/requests.h"
#include "tests/harness/sample.h"

namespace perseus {
namespace {

constexpr int kRounds = 3;
constexpr size_t kSamplesInRound = 16;

// Where the core changes its method: a slice, the limits of a small message, a fused group.
size_t random_bytes(const Plan& plan, Dice& dice) {
  constexpr size_t kSmall = 64 << 10;
  const size_t ranks = 1 + dice.below(plan.host_of_rank.size());
  const size_t fused = std::min(plan.fusion_bytes, kSmall);
  return dice.pick<size_t>({0, 8, dice.below(100), dice.below(5000), 256 * ranks, kSmall / ranks,
                            fused / 2, fused, dice.below(2 * kSmall)});
}

// Names come back in every round, for other operations. Some jobs have a tensor that fills a slot.
std::vector<Sample> random_round(const Job& job, const Plan& plan, const Teams& teams, int round,
                                 Dice& dice) {
  std::vector<Sample> samples;
  for (size_t i = 0; i < kSamplesInRound; ++i) {
    const bool is_large = round == 0 && i == 0 && (job.slot_bytes() <= 1 << 20 || dice.one_in(3));
    const size_t bytes =
        is_large ? job.slot_bytes() + dice.pick({0, 20'000}) : random_bytes(plan, dice);
    const std::string name = dice.one_in(4) ? "" : "t" + std::to_string(i);
    samples.emplace_back(name, teams.pick(dice), bytes, dice);
  }
  return samples;
}

// Submits the chosen samples in their order, and waits for them in another.
void play(const std::vector<Sample>& samples, std::vector<size_t> chosen, int rank, Engine& engine,
          Dice dice) {
  std::vector<Sample::Memory> memory(samples.size());
  std::vector<OperationPtr> operations(samples.size());
  for (size_t i : chosen) {
    if (dice.one_in(8)) std::this_thread::sleep_for(std::chrono::microseconds(dice.below(8000)));
    operations[i] = engine.submit(samples[i].request_for(rank, memory[i]));
  }
  dice.shuffle(chosen);
  for (size_t i : chosen) {
    EXPECT_EQ(outcome(engine, operations[i]), "done");
    samples[i].expect_result(rank, memory[i], *operations[i]);
    memory[i].clear();  // so that a sanitizer sees any later use
  }
}

// From one thread or two. Unnamed operations are matched by their order, so they keep it.
void play_in_own_order(const std::vector<Sample>& samples, int rank, Engine& engine, Dice& dice) {
  std::vector<size_t> first, second;
  for (size_t i = 0; i < samples.size(); ++i) {
    if (samples[i].is_for(rank) && !samples[i].is_named()) first.push_back(i);
  }
  const bool has_two_threads = dice.one_in(2);
  for (size_t i = 0; i < samples.size(); ++i) {
    if (!samples[i].is_for(rank) || !samples[i].is_named()) continue;
    std::vector<size_t>& order = has_two_threads && dice.one_in(2) ? second : first;
    order.insert(order.begin() + dice.below(order.size() + 1), i);
  }
  std::thread other(
      [&, own = Dice(dice.below(1000))] { play(samples, second, rank, engine, own); });
  play(samples, first, rank, engine, Dice(dice.below(1000)));
  other.join();
}

// One at a time, as blocking calls do.
void play_in_step(const std::vector<Sample>& samples, int rank, Engine& engine) {
  for (const Sample& sample : samples) {
    if (!sample.is_for(rank)) continue;
    Sample::Memory memory;
    const OperationPtr operation = engine.submit(sample.request_for(rank, memory), true);
    EXPECT_EQ(outcome(engine, operation), "done");
    sample.expect_result(rank, memory, *operation);
  }
}

void play_rounds(Job& job, const Plan& plan, Dice& dice, int seed) {
  const Teams teams(job, 3, dice);
  std::vector<std::vector<Sample>> rounds;
  for (int round = 0; round < kRounds; ++round) {
    rounds.push_back(random_round(job, plan, teams, round, dice));
  }
  job.on_each_rank([&](int rank, Engine& engine) {
    SCOPED_TRACE("hosts " + testing::PrintToString(plan.host_of_rank));
    Dice own(1000 * seed + rank);
    for (int round = 0; round < kRounds; ++round) {
      if (round == 1) {
        play_in_step(rounds[round], rank, engine);
      } else {
        play_in_own_order(rounds[round], rank, engine, own);
      }
    }
    teams.remove_sets(engine);
  });
}

class Property : public testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(, Property, testing::Range(0, seed_count()));

TEST_P(Property, EveryRankGetsWhatTheReferenceComputes) {
  Dice dice(GetParam());
  const Plan plan = random_plan(dice);
  Job job(plan);
  play_rounds(job, plan, dice, GetParam());
}

class OverTcp : public Property {};

INSTANTIATE_TEST_SUITE_P(, OverTcp, testing::Range(0, seed_count() / 3));

TEST_P(OverTcp, TheSameThoughConnectionsKeepBreaking) {
  Dice dice(GetParam());
  Plan plan = random_plan(dice);
  for (int more = dice.pick({1, 1, 8}); more > 0; --more) {
    plan.host_of_rank.push_back(
        *std::max_element(plan.host_of_rank.begin(), plan.host_of_rank.end()) + 1);
  }
  plan.tcp_sockets = dice.pick({4, 100});
  Job job(plan);
  std::promise<void> over;
  auto breaker = std::async([&, is_over = over.get_future()] {
    int broken = 0;
    for (std::chrono::milliseconds pause{2}; is_over.wait_for(pause) == std::future_status::timeout;
         ++pause) {
      broken += job.break_connections();
    }
    return broken;
  });
  play_rounds(job, plan, dice, GetParam());
  over.set_value();
  EXPECT_GT(breaker.get(), 0);
}

// Sums that are rounded on the way depend on the route, but never on the rank that reads them.
TEST_P(Property, InexactSumsAreCloseAndHaveTheSameBitsOnAllRanks) {
  Dice dice(GetParam());
  const Plan plan = random_plan(dice);
  Job job(plan);
  const Compress compress =
      dice.pick({Compress::Nowhere, Compress::BetweenHosts, Compress::Everywhere});
  std::vector<Floats> tensors(job.size(), Floats(dice.pick({100, 20'000})));
  std::vector<double> exact(tensors[0].size());
  for (Floats& tensor : tensors) {
    for (size_t i = 0; i < tensor.size(); ++i) {
      exact[i] += tensor[i] = static_cast<float>(dice.between(-999, 999)) / 999;
    }
  }
  job.on_each_rank([&](int rank, Engine& engine) {
    Request request = sum_of("x", tensors[rank]);
    request.compress = compress;
    EXPECT_EQ(outcome(engine, request), "done");
  });
  // Four roundings to FP16, or one to FP32 for each rank, by half a unit in the last place.
  const double tolerance = job.size() * (compress == Compress::Nowhere ? 0x1p-21 : 0x1p-9);
  for (size_t i = 0; i < exact.size(); ++i) ASSERT_NEAR(tensors[0][i], exact[i], tolerance) << i;
  for (const Floats& tensor : tensors) EXPECT_TRUE(tensor == tensors[0]);
}

}  // namespace
}  // namespace perseus
