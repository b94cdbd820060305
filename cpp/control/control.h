#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "control/links.h"
#include "negotiation/board.h"
#include "support/mapping.h"

namespace perseus {

// A rank's thread on the control channel: a tree of links from each rank to its host's leader, and
// from each leader to rank 0. Heartbeats, failures, inquiries and mail cross every link. Between
// hosts the links also carry negotiation: leaders report what their boards have ready, and rank 0
// tallies the hosts.
class Control {
 public:
  struct Hooks {
    // Called once, on this thread, after the failure has been passed on.
    std::function<void()> on_failure;
    // Rank 0 holds decisions back while its lanes are full, so that they fuse.
    std::function<bool()> lanes_are_full;
  };

  // `wakeup` has the thread look at the health, the watch, the mail and the lanes again.
  Control(const Topology& topology, const LinkWiring& links, Board& board, Health& health,
          Watch& watch, Mail& mail, const Wakeup& wakeup, Hooks hooks);
  // Sends what is left, and closes the links.
  ~Control();

 private:
  void run();
  void serve();
  void wait_for_events(Duration limit);
  void receive(Link& link);
  void route(const Inquiry& inquiry);
  void route(const Letter& letter);
  Link& link_towards(int rank);
  void beat();
  bool report_ready();
  void decide();
  void send_between_hosts(Frame::Type type, const std::vector<Ticket>& tickets);
  void publish(const std::vector<Ticket>& batch);
  bool is_remote(const Link& link) const;

  const Topology& topology_;
  Links links_;
  Board& board_;
  Health& health_;
  Watch& watch_;
  Mail& mail_;
  const Wakeup& wakeup_;
  Duration beat_interval_;
  Hooks hooks_;
  bool relays_;  // this rank is a leader, and there are other hosts
  std::unique_ptr<Mapping> host_tally_memory_;
  std::optional<Tally> host_tally_;              // on rank 0 only
  std::deque<std::vector<Ticket>> unpublished_;  // batches that wait for room in the log
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace perseus
