#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>

#include "transport/transport.h"

namespace perseus {

// Transports in memory. As in MPI, a send returns only when it has been received; as on a network
// that drops packets, a peer that is gone is silent. They throw if the core breaks their contract.
class MemoryNetwork {
 public:
  struct Quirks {
    int slow_rank = -1;  // its waits return long after its peers' do
  };

  explicit MemoryNetwork(Quirks quirks) : quirks_(quirks) {}

  std::shared_ptr<Network> as_seen_by(int rank);

  // Every transfer fails from now on.
  void cut();
  // Nothing moves from one rank to the other, and neither is told.
  void black_hole(int from, int to);

  struct Sent {
    size_t bytes = 0, messages = 0;
  };
  // By rank, since the last call.
  std::map<int, Sent> take_sent();

  size_t bytes_moved();
  size_t exchanges();
  size_t most_under_way();  // on one lane of one rank

 private:
  class Port;
  class End;
  using Route = std::tuple<int, int, int>;  // tag, sender, receiver

  // Bytes move only when one end waits for them, so a buffer that is reused too early shows.
  struct Wire {
    struct Half {
      std::shared_ptr<std::byte[]> buffer;
      Transfer transfer;
    };
    std::deque<Half> sends, receives;
    size_t moved = 0;
  };

  const Quirks quirks_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Route, Wire> wires_;
  std::set<std::pair<int, int>> black_holes_;
  std::map<int, Sent> sent_;
  bool is_cut_ = false;
  size_t bytes_moved_ = 0;
  size_t exchanges_ = 0;
  size_t most_under_way_ = 0;
};

}  // namespace perseus
