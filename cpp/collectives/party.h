#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "transport/exchanger.h"

namespace perseus {

// Chosen ranks of the job, as one of them reaches the others. Members are numbered from 0. They
// also stand in a circle, in which this one has place 0 and the next member place 1.
class Party {
 public:
  using Exchange = Exchanger::Exchange;

  // Up to so many members, a small exchange takes one round.
  static constexpr int kRadix = 8;

  Party(Exchanger& exchanger, std::vector<int> ranks, int own_rank);

  int size() const { return static_cast<int>(ranks_.size()); }
  int me() const { return me_; }
  int place_of(int member) const { return (member - me_ + size()) % size(); }
  int member_at(int place) const { return (me_ + place) % size(); }
  std::byte* buffer() const { return exchanger_.buffer(); }
  size_t capacity() const { return exchanger_.capacity(); }

  // These two add to the next exchange. They pass over this member, and an empty range.
  void send(int member, size_t offset, size_t bytes);
  void receive(int member, size_t offset, size_t bytes);

  Exchange start();
  // Also waits for all that were started before it.
  void finish(Exchange exchange) { exchanger_.finish(exchange); }
  void exchange() { finish(start()); }

  // Whether so many bytes from all members together cost less than the messages for them.
  bool is_small(size_t total) const;
  // Whether relay() and disseminate() beat a message to and from each member, for a block this
  // long.
  bool prefers_relays(size_t bytes_each) const;
  // An alltoall in few messages, which returns when it is done. Member i's block is the ith from
  // `offset`, and twice as many bytes after those are overwritten. Afterwards what a member has
  // sent this one is in the block of the member at the opposite place.
  void relay(size_t offset, size_t bytes_each);
  // An allgather in few messages, whose last round is left under way. The blocks lie end to end in
  // the order of their members' places, and `offset_of(size())` is their end.
  Exchange disseminate(const std::function<size_t(int place)>& offset_of);

 private:
  Exchanger& exchanger_;
  std::vector<int> ranks_;
  int me_;
  std::vector<std::pair<int, Transfer>> next_;  // with their turns
  std::vector<Transfer> ordered_;
};

}  // namespace perseus
