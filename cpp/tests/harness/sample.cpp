#include "tests/harness/sample.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>

namespace perseus {
namespace {

using reference::Bytes;

constexpr std::byte kUnwritten{0x55};

Pattern random_pattern(DType type, ReduceOp op, Dice& dice) {
  // Sums of the narrow integers wrap. Those of floats fit the 8 bits of a BFloat16.
  const int most = type == DType::Bool ? 1 : op == ReduceOp::Product ? 2 : is_float(type) ? 8 : 100;
  const bool is_signed = reference::decode(type, reference::encode(type, {-1}))[0] < 0;
  Pattern pattern;
  pattern.cycle.resize(Pattern::kPeriod);
  for (double& value : pattern.cycle) value = dice.between(is_signed ? -most : 0, most);
  return pattern;
}

testing::AssertionResult same_elements(DType type, const Bytes& actual, const Bytes& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the length differs";
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return testing::AssertionSuccess();
  }
  const size_t width = size_of(type);
  const size_t index =
      (std::mismatch(actual.begin(), actual.end(), expected.begin()).first - actual.begin()) /
      width;
  return testing::AssertionFailure() << "element " << index << " of " << actual.size() / width
                                     << " is " << reference::load(type, &actual[index * width])
                                     << ", not " << reference::load(type, &expected[index * width]);
}

}  // namespace

int seed_count() {
  const char* const count = std::getenv("PERSEUS_TEST_SEEDS");
  return count ? std::atoi(count) : 40;
}

Bytes Pattern::encode(DType type, size_t count) const {
  const Bytes tile = reference::encode(type, cycle);
  Bytes bytes(count * size_of(type));
  for (size_t at = 0; at < bytes.size(); at += tile.size()) {
    std::memcpy(&bytes[at], tile.data(), std::min(tile.size(), bytes.size() - at));
  }
  for (const auto& [index, value] : spikes) {
    reference::store(type, value, &bytes[index * size_of(type)]);
  }
  return bytes;
}

Sample::Sample(std::string name, int ranks, size_t bytes, Dice& dice)
    : type_(dice.one_in(3) ? DType::Float32
                           : static_cast<DType>(dice.below(static_cast<size_t>(DType::Int128)))),
      count_(
          std::max<int64_t>(static_cast<int64_t>(bytes / size_of(type_)) + dice.between(-1, 1), 0)),
      in_place_(dice.one_in(2)) {
  request_.name = std::move(name);
  request_.type_name = "type " + std::to_string(static_cast<int>(type_));
  request_.kind = dice.one_in(3) ? dice.pick({Kind::Allgather, Kind::Broadcast}) : Kind::Allreduce;
  if (request_.kind == Kind::Allreduce) choose_reduction(dice);
  if (request_.kind == Kind::Broadcast) request_.root = dice.between(0, ranks - 1);
  if (request_.kind == Kind::Allgather) request_.ragged = !dice.one_in(3);
  const bool is_ragged = request_.kind == Kind::Allgather && request_.ragged;
  for (int rank = 0; rank < ranks; ++rank) {
    patterns_.push_back(random_pattern(type_, request_.op, dice));
    rows_.push_back(is_ragged ? dice.pick<size_t>({0, 1, count_ / 3, count_}) : count_);
  }
  if (request_.kind == Kind::Allreduce && request_.op == ReduceOp::Sum && is_float(type_)) {
    while (count_ > 0 && dice.one_in(2)) add_spike(dice);
  }
  for (int rank = 0; rank < ranks; ++rank) {
    inputs_.push_back(patterns_[rank].encode(type_, rows_[rank]));
  }
  expected_ = expected();
}

void Sample::choose_reduction(Dice& dice) {
  request_.type = type_;
  request_.is_gradient = dice.one_in(4);
  while (dice.one_in(3)) cuts_.push_back(dice.below(count_ + 1));
  cuts_.push_back(count_);
  std::sort(cuts_.begin(), cuts_.end());
  if (dice.one_in(4)) {
    request_.op = dice.pick({ReduceOp::Min, ReduceOp::Max, ReduceOp::Product});
    return;
  }
  // Most requests keep the defaults, or hardly any would fuse.
  request_.average = dice.one_in(3);
  if (!is_float(type_)) return;
  request_.check_finite = dice.one_in(4);
  if (dice.one_in(4)) {
    request_.prescale = dice.pick({0.5, 1.0, 2.0});
    request_.postscale = dice.pick({0.25, 1.0, 3.0});
  }
  if (dice.one_in(2)) {
    request_.compress =
        dice.pick({Compress::BetweenHosts, Compress::Everywhere, Compress::OutsideSharedMemory});
    request_.compression_scale = dice.pick({1.0, 64.0});
  }
}

// A real infinity, a value beyond FP16, or values that FP16 holds while their sum is beyond it.
void Sample::add_spike(Dice& dice) {
  const size_t index = dice.below(count_);
  if (patterns_[0].spikes.count(index)) return;
  const bool sum_overflows = dice.one_in(2) && type_ != DType::BFloat16 && request_.prescale == 1;
  for (Pattern& pattern : patterns_) pattern.spikes[index] = sum_overflows ? 40'000 : 1;
  if (sum_overflows) return;
  const bool is_finite = !is_16_bit_float(type_) && !dice.one_in(3);
  patterns_[dice.below(patterns_.size())].spikes[index] = is_finite ? 1'000'001 : INFINITY;
}

double Sample::reduce(const std::vector<double>& by_rank) const {
  double result = by_rank[0] * request_.prescale;
  for (size_t rank = 1; rank < by_rank.size(); ++rank) {
    result = reference::merge(request_.op, result, by_rank[rank] * request_.prescale);
  }
  result = result * request_.postscale / (request_.average ? by_rank.size() : 1);
  return computes_in_float32(type_) ? reference::round_to(DType::Float32, result) : result;
}

Bytes Sample::expected() const {
  if (request_.kind == Kind::Broadcast) return inputs_[request_.root];
  if (request_.kind == Kind::Allgather) {
    Bytes all;
    for (const Bytes& input : inputs_) all.insert(all.end(), input.begin(), input.end());
    return all;
  }
  const auto reduce_each = [&](auto element_of) {
    std::vector<double> by_rank;
    for (const Pattern& pattern : patterns_) by_rank.push_back(element_of(pattern));
    return reduce(by_rank);
  };
  Pattern result;
  for (size_t i = 0; i < Pattern::kPeriod; ++i) {
    result.cycle.push_back(reduce_each([&](const Pattern& each) { return each.cycle[i]; }));
  }
  for (const auto& spike : patterns_[0].spikes) {
    result.spikes[spike.first] =
        reduce_each([&](const Pattern& each) { return each.spikes.at(spike.first); });
  }
  return result.encode(type_, count_);
}

Request Sample::request_for(int rank, Memory& memory) const {
  Request request = request_;
  request.shape = {static_cast<int64_t>(rows_[rank])};
  const size_t width = size_of(type_);
  if (request.kind == Kind::Broadcast) {
    memory.out = inputs_[rank];
    request.segments = {{nullptr, memory.out.data(), memory.out.size()}};
    return request;
  }
  memory.in = inputs_[rank];
  if (request.kind == Kind::Allgather) {
    request.row_bytes = request.ragged ? width : memory.in.size();
    request.segments = {{memory.in.data()}};
    request.allocate = [&memory, row_bytes = request.row_bytes](const auto& rows) {
      memory.out.assign(std::accumulate(rows.begin(), rows.end(), size_t{0}) * row_bytes,
                        kUnwritten);
      return memory.out.data();
    };
    return request;
  }
  memory.out = in_place_ ? memory.in : Bytes(memory.in.size(), kUnwritten);
  const std::byte* const in = (in_place_ ? memory.out : memory.in).data();
  size_t first = 0;
  for (size_t end : cuts_) {
    request.segments.push_back(
        {in + first * width, memory.out.data() + first * width, end - first});
    first = end;
  }
  return request;
}

void Sample::expect_result(int rank, const Memory& memory, const Operation& operation) const {
  SCOPED_TRACE(operation.label() + ", " + Description(operation.request).text());
  EXPECT_TRUE(same_elements(type_, memory.out, expected_));
  if (request_.kind != Kind::Broadcast) {
    EXPECT_TRUE(same_elements(type_, memory.in, inputs_[rank])) << "the input has changed";
  }
  if (!request_.check_finite) return;
  for (size_t i = 0; i < cuts_.size(); ++i) {
    bool in_is_finite = true;
    bool out_is_finite = true;
    for (const auto& [index, value] : patterns_[rank].spikes) {
      if (index >= cuts_[i] || (i > 0 && index < cuts_[i - 1])) continue;
      in_is_finite &= std::isfinite(value);
      out_is_finite &= std::isfinite(reference::load(type_, &expected_[index * size_of(type_)]));
    }
    EXPECT_EQ(operation.request.segments[i].in_is_finite, in_is_finite) << "segment " << i;
    EXPECT_EQ(operation.request.segments[i].out_is_finite, out_is_finite) << "segment " << i;
  }
}

}  // namespace perseus
