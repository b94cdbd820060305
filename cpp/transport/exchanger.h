#pragma once

#include <deque>

#include "transport/watch.h"

namespace perseus {

// A lane's transport, with a deadline on the progress of every transfer.
class Exchanger {
 public:
  // An exchange is known by the number of transfers up to its end.
  using Exchange = uint64_t;

  // So far.
  struct Traffic {
    uint64_t bytes_sent = 0;
    Duration waited{};  // in finish()
  };

  Exchanger(Network& network, int tag, size_t capacity, Watch& watch);

  std::byte* buffer() const { return buffer_; }
  size_t capacity() const { return capacity_; }
  const Traffic& traffic() const { return traffic_; }

  // The ranges may be of any length, and two ranks cut theirs alike.
  Exchange start(const std::vector<Transfer>& ranges);
  // Returns when that exchange and all earlier ones are done. Throws JobError.
  void finish(Exchange exchange);

 private:
  bool advance(Exchange exchange, Duration limit = kWatchInterval);
  void sit_out(Exchange exchange);

  const std::unique_ptr<Transport> transport_;
  const int tag_;
  std::byte* const buffer_;
  const size_t capacity_;
  Watch& watch_;
  std::vector<Transfer> transfers_;
  std::deque<Inquiry> unfinished_;
  uint64_t done_ = 0;
  Traffic traffic_;
};

}  // namespace perseus
