#include "tests/harness/tensors.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace perseus {
namespace {

using reference::Bytes;

constexpr std::byte kUnwritten{0x55};

Pattern random_pattern(DType type, ReduceOp op, Dice& dice) {
  // Sums of the narrow integers wrap. Those of floats fit the 8 bits of a BFloat16.
  const int most = type == DType::Bool ? 1 : op == ReduceOp::Product ? 2 : is_float(type) ? 8 : 100;
  Pattern pattern;
  pattern.cycle.resize(Pattern::kPeriod);
  const int least = reference::has_sign(type) ? -most : 0;
  for (double& value : pattern.cycle) value = dice.between(least, most);
  return pattern;
}

void append(Bytes& to, const Bytes& from, size_t first, size_t count) {
  to.insert(to.end(), from.begin() + first, from.begin() + first + count);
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

Tensors::Tensors(Kind kind, bool in_group, const std::vector<int>& job_ranks,
                 const std::vector<bool>& has_joined, size_t bytes, Dice& dice)
    : type_(dice.one_in(3) ? DType::Float32
                           : static_cast<DType>(dice.below(static_cast<size_t>(DType::Int128)))),
      count_(
          std::max<int64_t>(static_cast<int64_t>(bytes / size_of(type_)) + dice.between(-1, 1), 0)),
      in_place_(kind == Kind::Allreduce && dice.one_in(2)) {
  const size_t ranks = job_ranks.size();
  const bool reduces = kind == Kind::Allreduce || kind == Kind::ReduceScatter;
  request_.kind = kind;
  request_.type_name = "type " + std::to_string(static_cast<int>(type_));
  if (reduces) {
    choose_reduction(dice);
    choose_cuts(kind == Kind::Allreduce ? dice.pick({0, 0, 0, 1, 3}) : ranks - 1, dice);
  }
  if (kind == Kind::Allreduce && !in_group) {
    request_.is_gradient = dice.one_in(4);
    request_.check_finite = is_float(type_) && request_.op == ReduceOp::Sum && dice.one_in(4);
  } else if (kind == Kind::Broadcast) {
    request_.root = job_ranks[root_ = dice.below(ranks)];
  } else if (kind == Kind::Allgather) {
    request_.skips_joined = std::count(has_joined.begin(), has_joined.end(), true) > 0;
    request_.ragged = request_.skips_joined || !dice.one_in(3);
  }
  while (patterns_.size() < ranks) patterns_.push_back(random_pattern(type_, request_.op, dice));
  if (reduces && request_.op == ReduceOp::Sum && is_float(type_)) {
    while (count_ > 0 && dice.one_in(2)) add_spike(dice);
  }
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (has_joined[rank]) patterns_[rank] = {};
    inputs_.push_back(has_joined[rank] ? Bytes()
                                       : patterns_[rank].encode(type_, choose_rows(ranks, dice)));
  }
  if (reduces) reduced_ = reduced();
}

void Tensors::choose_cuts(size_t count, Dice& dice) {
  const bool is_even = dice.one_in(2);
  for (size_t i = 1; i <= count; ++i) {
    cuts_.push_back(is_even ? count_ * i / (count + 1) : dice.below(count_ + 1));
  }
  cuts_.push_back(count_);
  std::sort(cuts_.begin(), cuts_.end());
}

// For the next rank.
size_t Tensors::choose_rows(size_t ranks, Dice& dice) {
  if (!request_.sizes_output_late() || !request_.ragged) return count_;
  if (request_.kind == Kind::Allgather) return dice.pick<size_t>({0, 1, count_ / 3, count_});
  std::vector<uint64_t>& splits = splits_.emplace_back(ranks);
  for (uint64_t& rows : splits) rows = dice.pick<size_t>({0, 1, count_ / ranks, count_ / 2});
  return std::accumulate(splits.begin(), splits.end(), size_t{0});
}

void Tensors::choose_reduction(Dice& dice) {
  request_.type = type_;
  if (dice.one_in(4)) {
    request_.lanes = dice.between(1, 3);
    request_.has_short_pieces = dice.one_in(3);
  }
  if (dice.one_in(4)) {
    request_.op = dice.pick({ReduceOp::Min, ReduceOp::Max, ReduceOp::Product});
    return;
  }
  // Most requests keep the defaults, or hardly any would fuse.
  request_.average = dice.one_in(3);
  if (!is_float(type_)) return;
  if (dice.one_in(4)) {
    request_.prescale = dice.pick({0.5, 1.0, 2.0});
    request_.postscale = dice.pick({0.25, 1.0, 3.0});
  }
  if (dice.one_in(2)) {
    request_.compress = dice.pick({Compress::BetweenHosts, Compress::Everywhere});
    request_.compression_scale = dice.pick({1.0, 64.0});
  }
}

// A real infinity, a value beyond FP16, or values that FP16 holds while their sum is beyond it.
void Tensors::add_spike(Dice& dice) {
  const size_t index = dice.below(count_);
  if (patterns_[0].spikes.count(index)) return;
  const bool sum_overflows = dice.one_in(2) && type_ != DType::BFloat16 && request_.prescale == 1;
  for (Pattern& pattern : patterns_) pattern.spikes[index] = sum_overflows ? 40'000 : 1;
  if (sum_overflows) return;
  const bool is_finite = !is_16_bit_float(type_) && !dice.one_in(3);
  patterns_[dice.below(patterns_.size())].spikes[index] = is_finite ? 1'000'001 : INFINITY;
}

// A mean is over all ranks, those that have joined too.
double Tensors::reduce(const std::vector<double>& by_rank) const {
  double result = by_rank[0] * request_.prescale;
  for (size_t rank = 1; rank < by_rank.size(); ++rank) {
    result = reference::merge(request_.op, result, by_rank[rank] * request_.prescale);
  }
  result = result * request_.postscale / (request_.average ? patterns_.size() : 1);
  return computes_in_float32(type_) ? reference::round_to(DType::Float32, result) : result;
}

Bytes Tensors::reduced() const {
  const auto reduce_each = [&](auto element_of) {
    std::vector<double> by_rank;
    for (const Pattern& pattern : patterns_) {
      if (!pattern.cycle.empty()) by_rank.push_back(element_of(pattern));
    }
    return reduce(by_rank);
  };
  Pattern result;
  for (size_t i = 0; i < Pattern::kPeriod; ++i) {
    result.cycle.push_back(reduce_each([&](const Pattern& each) { return each.cycle[i]; }));
  }
  for (const Pattern& pattern : patterns_) {
    for (const auto& spike : pattern.spikes) {
      result.spikes[spike.first] =
          reduce_each([&](const Pattern& each) { return each.spikes.at(spike.first); });
    }
  }
  return result.encode(type_, count_);
}

Bytes Tensors::expected_on(int rank) const {
  if (request_.kind == Kind::Allreduce) return reduced_;
  if (request_.kind == Kind::Broadcast) return inputs_[root_];
  const size_t width = size_of(type_);
  Bytes result;
  if (request_.kind == Kind::ReduceScatter) {
    append(result, reduced_, cuts_[rank] * width, (cuts_[rank + 1] - cuts_[rank]) * width);
  } else if (request_.kind == Kind::Allgather) {
    for (const Bytes& input : inputs_) append(result, input, 0, input.size());
  }
  for (size_t sender = 0; sender < splits_.size(); ++sender) {
    const std::vector<uint64_t>& splits = splits_[sender];
    const size_t first = std::accumulate(splits.begin(), splits.begin() + rank, size_t{0});
    append(result, inputs_[sender], first * width, splits[rank] * width);
  }
  return result;
}

Request Tensors::request_for(int rank, Memory& memory) const {
  Request request = request_;
  const size_t width = size_of(type_);
  request.shape = {static_cast<int64_t>(inputs_[rank].size() / width)};
  if (request.kind == Kind::Broadcast) {
    memory.out = inputs_[rank];
    request.segments = {{nullptr, memory.out.data(), memory.out.size()}};
    return request;
  }
  memory.in = inputs_[rank];
  if (request.sizes_output_late()) {
    if (request.kind == Kind::Alltoall) request.splits = splits_[rank];
    request.row_bytes = request.ragged ? width : memory.in.size();
    request.segments = {{memory.in.data()}};
    request.allocate = [&memory, row_bytes = request.row_bytes](const auto& rows) {
      memory.out.assign(std::accumulate(rows.begin(), rows.end(), size_t{0}) * row_bytes,
                        kUnwritten);
      return memory.out.data();
    };
    return request;
  }
  const bool scatters = request.kind == Kind::ReduceScatter;
  const size_t out_count = scatters ? cuts_[rank + 1] - cuts_[rank] : count_;
  memory.out = in_place_ ? memory.in : Bytes(out_count * width, kUnwritten);
  const std::byte* const in = (in_place_ ? memory.out : memory.in).data();
  for (size_t i = 0; i + 1 < cuts_.size(); ++i) {
    std::byte* const out = scatters ? nullptr : memory.out.data() + cuts_[i] * width;
    request.segments.push_back({in + cuts_[i] * width, out, cuts_[i + 1] - cuts_[i]});
  }
  if (scatters) request.segments[rank].out = memory.out.data();
  return request;
}

void Tensors::expect_result(int rank, const Memory& memory, const Request& request) const {
  SCOPED_TRACE(Description(request_).text());
  EXPECT_TRUE(same_elements(type_, memory.out, expected_on(rank)));
  if (request_.kind != Kind::Broadcast) {
    EXPECT_TRUE(same_elements(type_, memory.in, inputs_[rank])) << "the input has changed";
  }
  if (!request_.check_finite) return;
  for (size_t i = 0; i + 1 < cuts_.size(); ++i) {
    bool in_is_finite = true;
    bool out_is_finite = true;
    for (const auto& [index, value] : patterns_[rank].spikes) {
      if (index < cuts_[i] || index >= cuts_[i + 1]) continue;
      in_is_finite &= std::isfinite(value);
      out_is_finite &= std::isfinite(reference::load(type_, &reduced_[index * size_of(type_)]));
    }
    EXPECT_EQ(request.segments[i].in_is_finite, in_is_finite) << "segment " << i;
    EXPECT_EQ(request.segments[i].out_is_finite, out_is_finite) << "segment " << i;
  }
}

}  // namespace perseus
