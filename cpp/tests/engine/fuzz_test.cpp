// What another rank sends, damaged at random. The sanitizers are half of the check.

#include "tests/harness/dice.h"
#include "tests/harness/requests.h"

namespace perseus {
namespace {

constexpr int kInputsPerSeed = 300;

std::string random_bytes(Dice& dice, size_t count) {
  std::string bytes(count, 0);
  for (char& byte : bytes)
    byte = static_cast<char>(dice.pick<size_t>({0, 1, 255, dice.below(256)}));
  return bytes;
}

std::string damaged(Dice& dice, std::string bytes) {
  for (int left = dice.between(1, 3); left > 0; --left) {
    const size_t at = dice.below(bytes.size() + 1), length = dice.below(5);
    bytes.replace(at, length, random_bytes(dice, dice.one_in(2) ? length : dice.below(9)));
  }
  return bytes;
}

Frame random_frame(Dice& dice) {
  Frame frame{dice.pick(
      {Frame::kHeartbeat, Frame::kReady, Frame::kDecided, Frame::kFailure, Frame::kLetter})};
  if (frame.type == Frame::kLetter) {
    frame.letter = {0, 1, static_cast<Letter::Topic>(dice.below(Letter::kTopicCount)),
                    dice.one_in(2), random_bytes(dice, dice.below(40))};
  }
  if (frame.type == Frame::kFailure) {
    frame.failure = {static_cast<Failure::Kind>(dice.below(Failure::kKindCount)),
                     static_cast<int>(dice.below(9)) - 1, random_bytes(dice, dice.below(9)),
                     random_bytes(dice, dice.below(40))};
  }
  if (frame.type == Frame::kReady || frame.type == Frame::kDecided) {
    frame.tickets.resize(dice.between(1, 3), {dice.below(100), dice.below(100), 0});
  }
  return frame;
}

// The frames that come out, encoded again, and whether the stream was refused after them.
std::pair<std::string, bool> parse_in_pieces(Dice& dice, std::string_view bytes) {
  FrameParser parser;
  std::string accepted;
  try {
    while (!bytes.empty()) {
      const std::string_view piece = bytes.substr(0, dice.between(1, 64));
      bytes.remove_prefix(piece.size());
      parser.feed(piece);
      while (const auto frame = parser.next()) accepted += encode(*frame);
    }
  } catch (const BadFrame&) {
    return {accepted, true};
  }
  return {accepted, false};
}

TEST(Fuzz, TheControlParserGivesBackWhatWasSentOrRefuses) {
  int refusals = 0;
  for (int seed = 0; seed < seed_count() * kInputsPerSeed; ++seed) {
    Dice dice(seed);
    std::string stream;
    for (int left = dice.between(1, 4); left > 0; --left) stream += encode(random_frame(dice));
    ASSERT_EQ(parse_in_pieces(dice, stream), std::pair(stream, false)) << "seed " << seed;
    stream = damaged(dice, stream);
    const auto result = parse_in_pieces(dice, stream);
    ASSERT_TRUE(starts_with(stream, result.first)) << "seed " << seed;
    ASSERT_EQ(parse_in_pieces(dice, stream), result) << "seed " << seed;
    refusals += result.second;
  }
  EXPECT_GT(refusals, 0);
}

TEST(Fuzz, AnOversizedMessageIsRefusedAtItsHeader) {
  const uint32_t header[] = {Frame::kFailure, Frame::kLargestBody + 1};
  FrameParser parser;
  parser.feed({reinterpret_cast<const char*>(header), sizeof header});
  EXPECT_THROW(parser.next(), BadFrame);
}

TEST(Fuzz, ADamagedSnapshotIsReadWithinItsBytesOrRefused) {
  Snapshot snapshot{true, 2.5, {0, 3}, {}, "history", {{3, {0, 2}}}};
  snapshot.pending.push_back(
      {7, 8, 3, 0, "a", "'a'", "barrier", "a.py:1", "", true, true, false, false, true, false});
  for (int seed = 0; seed < seed_count() * kInputsPerSeed; ++seed) {
    Dice dice(seed);
    const std::string bytes = damaged(dice, snapshot.serialize());
    try {
      ASSERT_EQ(Snapshot::parse(bytes).serialize().size(), bytes.size()) << "seed " << seed;
    } catch (const std::runtime_error& error) {
      ASSERT_STREQ(error.what(), "a message ends too early");
    }
  }
}

}  // namespace
}  // namespace perseus
