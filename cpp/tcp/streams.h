#pragma once

#include <list>
#include <map>
#include <vector>

#include "tcp/incoming.h"
#include "tcp/outgoing.h"
#include "tcp/recency.h"

namespace perseus {

// How a rank and its peers reach each other over TCP.
struct TcpWiring {
  int rank = 0;
  std::string secret;
  std::vector<int> listeners;                  // which are duplicated
  std::map<int, std::vector<Endpoint>> peers;  // by rank, where each stream to it connects
  size_t most_sockets = SIZE_MAX;              // in each direction
};

// All streams from and to a rank. One connects when it first has a frame. Beyond the limit on
// sockets, that which has been quiet for longest is closed, and its stream resumes when it has to.
//
// It has no thread, and the caller does the locking.
class Streams {
 public:
  Streams(TcpWiring wiring, FrameSink& sink);
  Streams(const Streams&) = delete;

  // Readable while serve() has something to do.
  int fd() const { return poller_.fd(); }
  void serve();

  size_t count_to(int peer) const { return wiring_.peers.at(peer).size(); }
  // Frames leave at the next flush() or serve(), in the order of these calls.
  std::pair<const Outgoing*, uint64_t> push(int peer, int index, Outgoing::Frame frame);
  void flush();

  // These look at all streams with the peer.
  bool has_unacknowledged(int peer) const;
  // It no longer listens, and all that it has sent has been read.
  bool is_gone(int peer) const;
  uint64_t traffic(int peer) const;
  std::string trouble(int peer) const;

 private:
  using Key = std::pair<int, int>;  // the peer, and the index among its streams

  // A connection that has been accepted, and has yet to prove itself.
  struct Caller {
    std::unique_ptr<Poller::Entry> socket;
    Handshake handshake;
    std::string heard = {};
    int ticks = 0;
  };

  void accept_from(Poller::Entry& listener);
  void hear(std::list<Caller>::iterator caller);
  void make_room_for_caller();
  void review(Incoming& stream);
  void review(Outgoing& stream);
  void connect_waiting();
  void keep_ticking();
  void tick();

  const TcpWiring wiring_;
  FrameSink& sink_;
  Poller poller_;
  Poller::Entry timer_;
  bool is_ticking_ = false;

  std::list<Poller::Entry> listeners_;
  std::string trouble_with_callers_;
  std::list<Caller> callers_;

  std::map<Key, Incoming> incoming_;
  std::map<Key, Outgoing> outgoing_;
  Recency<Incoming> accepted_;   // those that have a socket
  Recency<Outgoing> connected_;  // the same
  Recency<Outgoing> waiting_;    // for one
  std::vector<Outgoing*> unflushed_;
};

}  // namespace perseus
