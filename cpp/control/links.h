#pragma once

#include <array>
#include <map>
#include <set>

#include "control/link.h"
#include "support/bell.h"

namespace perseus {

// How a rank reaches its neighbours in the control tree. The descriptors are duplicated.
struct LinkWiring {
  std::vector<std::pair<int, int>> sockets;  // each after its peer's rank
  std::optional<TcpWiring> streams = {};     // of a leader, to those on other hosts
};

// All links of a rank, for one thread.
class Links : FrameSink {
 public:
  explicit Links(const LinkWiring& wiring);

  // By peer.
  auto begin() const { return all_.begin(); }
  auto end() const { return all_.end(); }
  Link& at(int peer) const { return *all_.at(peer); }

  // Returns the links that may have frames, or be gone. Either eventfd ends the wait too, and is
  // read; -1 stands for none.
  std::vector<Link*> wait(Duration limit, std::array<int, 2> events);

  // Gives what has been sent a moment to arrive.
  void flush();
  // Or a peer would wait for acknowledgements that nobody sends. Nothing may be called afterwards.
  void close() { streams_.reset(); }

 private:
  std::byte* place_for(int peer, const FrameHeader& header) override;
  void on_frame(int peer, const FrameHeader& header) override;
  void on_break(int peer) override { broken_.insert(peer); }

  std::optional<Streams> streams_;
  std::map<int, std::unique_ptr<Link>> all_;
  std::vector<SocketLink*> sockets_;
  std::vector<Link*> stirred_;
  std::set<int> broken_;
};

}  // namespace perseus
