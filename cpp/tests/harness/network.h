#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "support/bell.h"
#include "transport/transport.h"

namespace perseus {

// Transports in memory. As in MPI, a send returns only when it has been received; as on a network
// that drops packets, a peer that is gone is silent. They throw if the core breaks their contract.
class Network {
 public:
  struct Quirks {
    int slow_rank = -1;  // its exchanges return long after its peers' do
    bool abort_throws = false;
  };

  explicit Network(Quirks quirks) : quirks_(quirks) {}

  std::shared_ptr<Transport> connect(int rank, int lane, size_t capacity);

  // Every exchange throws from now on.
  void cut();

  size_t bytes_moved();
  size_t exchanges();

 private:
  class Endpoint;
  using Route = std::tuple<int, int, int>;  // lane, sender, receiver

  const Quirks quirks_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Route, std::vector<std::byte>> in_flight_;
  bool is_cut_ = false;
  size_t bytes_moved_ = 0;
  size_t exchanges_ = 0;
};

}  // namespace perseus
