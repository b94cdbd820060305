#pragma once

#include <vector>

#include "tcp/streams.h"

namespace perseus {

// A port on the loopback interface for each rank.
class Loopback {
 public:
  explicit Loopback(int ranks);

  // With so many streams to each of `peers`.
  TcpWiring wiring(int rank, const std::vector<int>& peers, int streams = 1) const;
  uint16_t port_of(int rank) const { return ports_.at(rank); }
  // Once its streams have their copy, so that the port closes with them.
  void let_go(int rank) { listeners_.at(rank) = {}; }

 private:
  std::vector<Descriptor> listeners_;
  std::vector<uint16_t> ports_;
};

// Breaks every TCP connection of this process that is open to the port, as a reset would. Returns
// how many there were.
int break_connections_to(uint16_t port);

}  // namespace perseus
