#pragma once

#include <map>
#include <random>
#include <string>
#include <vector>

#include "tests/harness/job.h"
#include "tests/harness/reference.h"

namespace perseus {

// How many random jobs a property test runs: PERSEUS_TEST_SEEDS.
int seed_count();

// Unlike the standard distributions, this gives one sequence for a seed with every library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  size_t below(size_t limit) { return engine_() % limit; }
  int between(int least, int most) { return least + static_cast<int>(below(most - least + 1)); }
  bool one_in(size_t chances) { return below(chances) == 0; }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (size_t left = items.size(); left > 1; --left)
      std::swap(items[left - 1], items[below(left)]);
  }

 private:
  std::mt19937_64 engine_;
};

// A tensor of any length that is cheap to make: a cycle of prime length, with a few exceptions.
struct Pattern {
  static constexpr size_t kPeriod = 251;

  std::vector<double> cycle;
  std::map<size_t, double> spikes;

  reference::Bytes encode(DType type, size_t count) const;
};

// One random operation with every rank's input, and the result by the reference. Partial sums are
// exact in each type that they travel in, or overflow it, so every route must give the same bits.
class Sample {
 public:
  // What a rank's request points to.
  struct Memory {
    reference::Bytes in;
    reference::Bytes out;
  };

  // The operation has about `bytes` from each rank.
  Sample(std::string name, int ranks, size_t bytes, Dice& dice);

  bool is_named() const { return !request_.name.empty(); }
  Request request_for(int rank, Memory& memory) const;
  void expect_result(int rank, const Memory& memory, const Operation& operation) const;

 private:
  void choose_reduction(Dice& dice);
  void add_spike(Dice& dice);
  double reduce(const std::vector<double>& by_rank) const;
  reference::Bytes expected() const;

  Request request_;  // without memory
  DType type_;
  size_t count_;
  std::vector<size_t> cuts_;  // where the segments of an allreduce end
  std::vector<size_t> rows_;  // of an allgather, by rank
  bool in_place_;
  std::vector<Pattern> patterns_;
  std::vector<reference::Bytes> inputs_;
  reference::Bytes expected_;
};

}  // namespace perseus
