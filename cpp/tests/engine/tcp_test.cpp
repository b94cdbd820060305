// Our own streams, on the loopback interface.

#include <cstring>
#include <filesystem>

#include "tcp/tcp_network.h"
#include "tests/harness/dice.h"
#include "tests/harness/requests.h"

namespace perseus {
namespace {

constexpr Duration kSurely = std::chrono::seconds(30), kMoment = std::chrono::milliseconds(200);
constexpr size_t kPart = Transfer::kMostBytes;

// The digests are from Python's hmac module. The lengths are those at which the padding changes.
TEST(Tcp, TheProofsAreHmacSha256) {
  const std::map<size_t, std::string> digests{
      {0, "b613679a0814d9ec772f95d778c35fc5ff1697c493715653c6c712144292c5ad"},
      {55, "eb324b32f52519a88d9318ea349fcad3cf8edb92b5559b0790681b7c0b7fd34d"},
      {56, "1ef46d3703cc0a695223a29bd06a1bc662d1f29367d4983baba068a450732617"},
      {64, "91e19c4e9b780eb4653d8005d05f78cc96cf19a9a6264e19abbe87601cb71a17"},
      {65, "afddab7e90f0471598c47d06b05fb8a4e3638af8e11fbd21d7c2c469ae2ca98a"},
      {200, "b1db26561b22ff1267628877958aea3c25662b2421c66b28125c3c99881c19f8"}};
  for (const auto& [length, expected] : digests) {
    std::string key, hex;
    while (key.size() < length % 131) key += static_cast<char>(key.size());
    for (const unsigned char byte : hmac_sha256(key, std::string(length, 'a'))) {
      hex += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    }
    EXPECT_EQ(hex, expected) << length;
  }
}

TEST(Tcp, NoByteOfAHandshakeCanChangeUnnoticed) {
  Handshake listener("secret"), caller("secret");
  const std::string hello = caller.hello(listener.challenge(), {1, 2, 3});
  const auto flipped = [](std::string bytes, size_t at) { return bytes[at] ^= 1, bytes; };
  for (size_t at = 0; at < hello.size(); ++at) {
    EXPECT_FALSE(Handshake(listener).check_hello(flipped(hello, at)));
  }
  Handshake later("secret");
  later.challenge();
  EXPECT_FALSE(later.check_hello(hello));
  ASSERT_EQ(listener.check_hello(hello).value().index, 3);
  const std::string welcome = listener.welcome(7);
  for (size_t at = 0; at < welcome.size(); ++at) {
    EXPECT_FALSE(Handshake(caller).check_welcome(flipped(welcome, at)));
  }
  EXPECT_EQ(caller.check_welcome(welcome), 7u);
}

TEST(Tcp, ARankOfAnotherJobGetsNothingThroughAndIsToldSo) {
  const Loopback ports(2);
  TcpWiring foreign = ports.wiring(0, {1});
  foreign.secret = "another";
  TcpNetwork stranger(foreign), network(ports.wiring(1, {0}));
  const auto from = stranger.open(0, kPart), to = network.open(0, kPart);
  from->start({{1, true, 0, 100}});
  to->start({{0, false, 0, 100}});
  EXPECT_EQ(to->wait(1, kMoment).done, 0u);
  while (from->state_of(1).trouble.empty()) std::this_thread::yield();
  EXPECT_TRUE(starts_with(from->state_of(1).trouble, "connecting to port "));
}

TEST(Tcp, StrangersWhoStaySilentOrBabbleHoldNobodyUp) {
  const Loopback ports(2);
  TcpWiring small = ports.wiring(1, {0});
  small.most_sockets = 4;
  TcpNetwork sender(ports.wiring(0, {1})), receiver(small);
  const auto from = sender.open(0, kPart), to = receiver.open(0, kPart);
  std::vector<Descriptor> strangers;
  for (uint64_t count = 1; count <= 20; ++count) {
    strangers.push_back(start_connecting({"127.0.0.1", ports.port_of(1), "127.0.0.1"}));
    send_whole(strangers.back().get(), std::string(count % 2 * 7 * count, 'x'));
    from->buffer()[0] = std::byte(count);
    from->start({{1, true, 0, 1}});
    to->start({{0, false, 0, 1}});
    ASSERT_EQ(to->wait(count, kSurely).done, count);
    EXPECT_EQ(to->buffer()[0], std::byte(count));
  }
}

// Or else the root of a broadcast would fill the memory of a rank that is late.
TEST(Tcp, ASenderGetsOnlySoFarAheadAndHoldsUpNoOtherTag) {
  const Loopback ports(2);
  TcpNetwork sender(ports.wiring(0, {1}, 2)), receiver(ports.wiring(1, {0}, 2));
  const auto from = sender.open(0, kPart), to = receiver.open(0, kPart);
  constexpr uint64_t kAllowed = (8 << 20) / kPart;
  for (uint64_t count = 1; count <= kAllowed + 1; ++count) {
    std::memset(from->buffer(), static_cast<int>(count), kPart);
    from->start({{1, true, 0, kPart}});
    ASSERT_EQ(from->wait(count, count <= kAllowed ? kSurely : kMoment).done,
              std::min(count, kAllowed));
  }
  const auto other_from = sender.open(1, kPart), other_to = receiver.open(1, kPart);
  other_from->start({{1, true, 0, kPart}});
  other_to->start({{0, false, 0, kPart}});
  EXPECT_EQ(other_to->wait(1, kSurely).done, 1u);
  for (uint64_t count = 1; count <= kAllowed + 1; ++count) {
    to->start({{0, false, 0, kPart}});
    ASSERT_EQ(to->wait(count, kSurely).done, count);
    EXPECT_EQ(std::count(to->buffer(), to->buffer() + kPart, std::byte(count)), ptrdiff_t{kPart});
  }
  EXPECT_EQ(from->wait(kAllowed + 1, kSurely).done, kAllowed + 1);
}

class Resumption : public testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(, Resumption, testing::Range(0, seed_count() / 5));

TEST_P(Resumption, EveryByteArrivesOnceWhereverConnectionsBreak) {
  const Loopback ports(2);
  TcpNetwork sender(ports.wiring(0, {1}, 2)), receiver(ports.wiring(1, {0}, 2));
  constexpr size_t kCapacity = 16 * kPart;
  const auto from = sender.open(0, kCapacity), to = receiver.open(0, kCapacity);
  Dice dice(GetParam());
  uint64_t count = 0;
  for (int round = 0, broken = 0; round < 8 || broken < 8; ++round) {
    std::vector<Transfer> sends, receives;
    size_t end = 0;
    for (int left = dice.between(1, 16); left > 0; --left, ++count) {
      const size_t bytes =
          dice.pick<size_t>({1, 1 + dice.below(5000), 1 + dice.below(kPart), kPart});
      std::memset(from->buffer() + end, dice.between(1, 255), bytes);
      from->buffer()[end + dice.below(bytes)] = {};
      sends.push_back({1, true, end, bytes});
      receives.push_back({0, false, end, bytes});
      end += bytes;
    }
    const bool is_early = dice.one_in(2);
    if (!is_early) to->start(receives);
    from->start(sends);
    for (int left = dice.between(0, 2); left > 0; --left) {
      std::this_thread::sleep_for(std::chrono::microseconds(dice.below(300)));
      broken += break_connections_to(ports.port_of(1));
    }
    if (is_early) to->start(receives);
    ASSERT_EQ(to->wait(count, kSurely).done, count);
    ASSERT_EQ(from->wait(count, kSurely).done, count);
    ASSERT_EQ(std::memcmp(from->buffer(), to->buffer(), end), 0);
  }
}

TEST(Tcp, MorePeersThanSocketsTakeTurns) {
  constexpr int kRanks = 12, kSockets = 3;
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  Plan plan{"", {}, 1};
  for (int rank = 0; rank < kRanks; ++rank) plan.host_of_rank.push_back(rank);
  plan.tcp_sockets = kSockets;
  Job job(plan);
  job.on_each_rank([](int, Engine& engine) { EXPECT_EQ(outcome(engine, Request()), "done"); });
  const auto before = descriptors();
  job.on_each_rank([&](int rank, Engine& engine) {
    Floats values(200'000, rank);
    EXPECT_EQ(outcome(engine, sum_of("x", values)), "done");
    EXPECT_TRUE(values == Floats(200'000, kRanks * (kRanks - 1) / 2));
  });
  EXPECT_LE(descriptors() - before, kRanks * 2 * kSockets);
}

}  // namespace
}  // namespace perseus
