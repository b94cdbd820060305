#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <vector>

#include "engine/engine.h"
#include "tests/harness/loopback.h"
#include "tests/harness/memory_network.h"

namespace perseus {

struct Plan {
  const char* name;
  std::vector<int> host_of_rank;
  int lanes = 4;
  bool two_level = true;
  std::vector<int> cores = {1};  // by rank; the last one stands for the remaining ranks
  size_t fusion_bytes = Options().fusion_bytes;
  Duration timeout = std::chrono::seconds(30);
  bool least_buffers = false;  // for the transports, so that short tensors travel in many pieces
  int puppet = -1;             // a rank that has no engine: the test acts for it
  MemoryNetwork::Quirks quirks = {};
  GpuOptions gpu = {};
  int doomed = -1;         // a rank that the test may cut off, and that leads no host
  size_t tcp_sockets = 0;  // unless 0, hosts are linked by real streams, with this limit on sockets

  // Unless empty, each rank listens under this and its number, and has a stack of one long frame.
  static constexpr size_t kFrameBytes = 3 * Frame::kLargestLetter;
  std::string status_socket = {};
};

// A process set, or the whole job.
struct Team {
  uint32_t set;
  std::vector<int> ranks;

  // -1 if the rank is not a member.
  int index_of(int rank) const;
};

inline void PrintTo(const Plan& plan, std::ostream* out) { *out << plan.name; }

// Real engines in one process, wired as the ranks of a job are. Hosts are named "h0", "h1", ...
class Job {
 public:
  explicit Job(const Plan& plan);
  ~Job();

  int size() const { return static_cast<int>(engines_.size()); }
  Engine& operator[](int rank) { return *engines_.at(rank); }
  MemoryNetwork& network() { return network_; }
  size_t slot_bytes() const { return MemoryLayout(topology_of(0), options_of(0)).slot_bytes; }

  // Runs `body` for each rank that has an engine, on a thread each.
  void on_each_rank(const std::function<void(int rank, Engine& engine)>& body);

  Team everyone() const;
  // On all members at once. Sets are numbered from 1.
  Team add_set(const std::vector<int>& ranks, bool replays = false, uint32_t whole = 0);

  // Straight to the board of the rank's host.
  void post_for(int rank, const std::vector<Ticket>& tickets);

  // Of a job over TCP: all to and from other hosts. Returns how many there were.
  int break_connections();

  // To the others it looks as if its process had ended.
  void cut_off_the_doomed();

  // The puppet sends no heartbeats, so it is frozen until it is killed.
  void puppet_posts(const Request& request);
  void puppet_sends(const Frame& frame);
  void puppet_takes_board_lock();
  void kill_puppet();

 private:
  Topology topology_of(int rank) const;
  Options options_of(int rank) const;
  void link_over_tcp(int rank);
  void share_memory(const std::vector<int>& ranks);
  void link(int rank, int other);

  const Plan plan_;
  MemoryNetwork network_;
  std::optional<Loopback> control_ports_, data_ports_;
  std::vector<Wiring> wirings_;
  std::vector<int> wake_fds_;
  uint32_t set_count_ = 0;
  std::vector<std::unique_ptr<Engine>> engines_;
};

}  // namespace perseus
