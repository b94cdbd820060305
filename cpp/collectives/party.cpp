#include "collectives/party.h"

#include <algorithm>
#include <cstring>

namespace perseus {
namespace {

// What a round trip and a message cost, in bytes that could have been sent instead.
constexpr size_t kRoundTripBytes = 64 << 10;
constexpr size_t kMessageBytes = 4 << 10;

}  // namespace

Party::Party(Exchanger& exchanger, std::vector<int> ranks, int own_rank)
    : exchanger_(exchanger),
      ranks_(std::move(ranks)),
      me_(static_cast<int>(std::find(ranks_.begin(), ranks_.end(), own_rank) - ranks_.begin())) {}

// Receives go first, so that bytes find their place. Each member then sends round the circle from
// its own place, so at any time all send to different ones.
void Party::send(int member, size_t offset, size_t bytes) {
  if (member == me_ || bytes == 0) return;
  next_.push_back({place_of(member), {ranks_[member], true, offset, bytes}});
}

void Party::receive(int member, size_t offset, size_t bytes) {
  if (member == me_ || bytes == 0) return;
  next_.push_back({-place_of(member), {ranks_[member], false, offset, bytes}});
}

Party::Exchange Party::start() {
  std::sort(next_.begin(), next_.end(), [](auto& a, auto& b) {
    return std::tie(a.first, a.second.offset) < std::tie(b.first, b.second.offset);
  });
  ordered_.clear();
  for (const auto& [turn, transfer] : next_) ordered_.push_back(transfer);
  next_.clear();
  return exchanger_.start(ordered_);
}

bool Party::is_small(size_t total) const {
  return total <= std::max(kRoundTripBytes, size() * kMessageBytes);
}

bool Party::prefers_relays(size_t bytes_each) const {
  size_t rounds = 0, messages = 0;
  for (int unit = 1; unit < size(); unit *= kRadix, ++rounds) {
    messages += std::min(kRadix - 1, (size() - 1) / unit);
  }
  const size_t saved = 2 * (size() - 1 - messages) * kMessageBytes;
  return saved > (rounds - 1) * (size() * bytes_each + 2 * kRoundTripBytes);
}

// Bruck's alltoall: in each round a block goes as far as one digit of its place says.
void Party::relay(size_t offset, size_t bytes_each) {
  const size_t total = size() * bytes_each, outbox = offset + total, inbox = outbox + total;
  for (int unit = 1; unit < size(); unit *= kRadix) {
    const auto for_each_hop = [&](auto on_block, auto on_hop) {
      size_t end = 0;
      for (int far = unit; far < std::min(size(), unit * kRadix); far += unit) {
        const size_t first = end;
        for (int place = far; place < size(); ++place) {
          if (place / unit % kRadix != far / unit) continue;
          on_block(buffer() + offset + member_at(place) * bytes_each, end);
          end += bytes_each;
        }
        on_hop(far, first, end - first);
      }
    };
    for_each_hop([&](std::byte* block,
                     size_t at) { std::memcpy(buffer() + outbox + at, block, bytes_each); },
                 [&](int far, size_t at, size_t bytes) {
                   send(member_at(far), outbox + at, bytes);
                   receive(member_at(size() - far), inbox + at, bytes);
                 });
    exchange();
    for_each_hop(
        [&](std::byte* block, size_t at) { std::memcpy(block, buffer() + inbox + at, bytes_each); },
        [](int, size_t, size_t) {});
  }
}

// Bruck's allgather: in each round a member passes on all that it has, and so gets kRadix times
// as much.
Party::Exchange Party::disseminate(const std::function<size_t(int place)>& offset_of) {
  Exchange round = {};
  for (int have = 1; have < size(); have *= kRadix) {
    finish(round);
    for (int far = have; far < std::min(size(), have * kRadix); far += have) {
      const int count = std::min(have, size() - far);
      send(member_at(size() - far), offset_of(0), offset_of(count) - offset_of(0));
      receive(member_at(far), offset_of(far), offset_of(far + count) - offset_of(far));
    }
    round = start();
  }
  return round;
}

}  // namespace perseus
