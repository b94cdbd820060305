#include <gtest/gtest.h>

#include <cstring>
#include <limits>
#include <random>

#include "tests/kernels/call.h"

namespace perseus {
namespace {

constexpr DType kIntegerTypes[] = {DType::Bool,   DType::Int8,   DType::UInt8,
                                   DType::Int16,  DType::UInt16, DType::Int32,
                                   DType::UInt32, DType::Int64,  DType::UInt64};

// Four such values have a product that a double holds exactly, and that wraps the narrow types.
Bytes random_integers(DType type, size_t count, std::mt19937& random) {
  const bool can_be_negative = reference::decode(type, reference::encode(type, {-1}))[0] < 0;
  std::vector<double> values(count);
  for (double& value : values) {
    value = type == DType::Bool ? random() % 2 : random() % 2000;
    if (can_be_negative) value -= 1000;
  }
  return reference::encode(type, values);
}

Bytes expected_integers(const Recipe& recipe, const std::vector<Bytes>& inputs) {
  std::vector<double> results = reference::decode(recipe.from, inputs[0]);
  for (size_t source = 1; source < inputs.size(); ++source) {
    const std::vector<double> next = reference::decode(recipe.from, inputs[source]);
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = reference::merge(recipe.op, results[i], next[i]);
    }
  }
  for (double& value : results) value = value * recipe.scale.factor / recipe.scale.divisor;
  return reference::encode(recipe.to, results);
}

template <typename T>
Bytes bytes_of(T value) {
  Bytes bytes(sizeof value);
  std::memcpy(bytes.data(), &value, sizeof value);
  return bytes;
}

TEST(Integers, EveryOpScaleLengthAndAlignment) {
  std::mt19937 random(2);
  for (DType type : kIntegerTypes) {
    for (ReduceOp op : kAllOps) {
      for (Scale scale : {Scale{1, 1}, {1, 3}, {1, 4}, {0.5, 1}, {-2.5, 7}}) {
        for (size_t count : {0, 1, 33, 256, 515}) {
          const Recipe recipe{type, type, scale, op};
          std::vector<Bytes> inputs(1 + random() % 4);
          for (Bytes& input : inputs) input = random_integers(type, count, random);
          const Combined combined =
              call(Variant::Fastest, recipe, inputs, random() % 16, random() % 2);
          ASSERT_TRUE(combined.bytes == expected_integers(recipe, inputs)) << describe(recipe);
          ASSERT_TRUE(combined.is_finite);
        }
      }
    }
  }
}

TEST(Integers, PartialSumsLoseNothingBeforeTheyAreDivided) {
  std::mt19937 random(3);
  for (DType type : kIntegerTypes) {
    const Scale mean{1, 4};
    const DType wide = partial_type(type, mean);
    std::vector<Bytes> inputs(4);
    for (Bytes& input : inputs) input = random_integers(type, 301, random);
    const Bytes left = call(Variant::Fastest, {type, wide}, {inputs[0], inputs[1]}, 1).bytes;
    const Bytes right = call(Variant::Fastest, {type, wide}, {inputs[2], inputs[3]}, 3).bytes;
    const Bytes total = call(Variant::Fastest, {wide, wide}, {left, right}, 5).bytes;
    EXPECT_TRUE(call(Variant::Fastest, {wide, type, mean}, {total}).bytes ==
                expected_integers({type, type, mean}, inputs))
        << describe({type, wide});
  }
}

template <typename T>
void check_extremes(DType type) {
  const Bytes least = bytes_of(std::numeric_limits<T>::min());
  const Bytes most = bytes_of(std::numeric_limits<T>::max());
  const auto result = [&](Scale scale, ReduceOp op, std::vector<Bytes> inputs) {
    return call(Variant::Fastest, {type, type, scale, op}, std::move(inputs)).bytes;
  };
  EXPECT_TRUE(result({1, 3}, ReduceOp::Sum, {most, most, most}) == most);
  EXPECT_TRUE(result({1, 3}, ReduceOp::Sum, {least, least, least}) == least);
  EXPECT_TRUE(result({}, ReduceOp::Sum, {most, bytes_of(T{1})}) == least);
  EXPECT_TRUE(result({}, ReduceOp::Product, {most, most}) == bytes_of(T{1}));
  EXPECT_TRUE(result({}, ReduceOp::Min, {most, least}) == least);
  EXPECT_TRUE(result({}, ReduceOp::Max, {least, most}) == most);
}

TEST(Integers, ExtremesAverageExactlyAndOtherwiseWrap) {
  check_extremes<int32_t>(DType::Int32);
  check_extremes<uint32_t>(DType::UInt32);
  check_extremes<int64_t>(DType::Int64);
  check_extremes<uint64_t>(DType::UInt64);
}

TEST(Integers, AnyByteButZeroIsTrue) {
  const Recipe all{DType::Bool, DType::Bool, {}, ReduceOp::Product};
  EXPECT_TRUE(call(Variant::Fastest, all, {bytes_of<uint8_t>(2), bytes_of<uint8_t>(128)}).bytes ==
              bytes_of<uint8_t>(1));
}

}  // namespace
}  // namespace perseus
