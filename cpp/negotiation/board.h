#pragma once

#include <atomic>
#include <vector>

#include "negotiation/tally.h"
#include "support/bell.h"
#include "support/descriptor.h"
#include "support/health.h"
#include "support/topology.h"

namespace perseus {

// Negotiation inside a host, in shared memory.
//
// Ranks post tickets to a tally. What becomes ready is appended in batches to a log that all ranks
// read, which gives them one order and one grouping. On a single host the first rank with nothing
// to do cuts the next batch. Otherwise the leader's Control takes what is ready to the other
// hosts, and publishes what they all agree on. Nobody is woken before there is work.
//
// A busy rank does not hold up the process sets that it is not in, so they could lap it in the log.
// Nothing is appended until the slowest rank has made room.
class Board {
 public:
  // Where the threads of one rank sleep.
  struct alignas(kCacheLine) Seat {
    Bell callers;
    Bell workers;
    std::atomic<int> attending;  // callers that will run whatever is decided, so workers can sleep
    alignas(kCacheLine) std::atomic<uint64_t> cursor;  // in the log
  };

  static constexpr size_t kLogLength = kMostPending + (1 << 14);

  static size_t bytes_needed(int local_size);

  // `wake_fd` is the eventfd that the leader's Control listens to.
  Board(std::byte* memory, const Topology& topology, int wake_fd, Duration spin,
        const Health& health);

  Seat& seat() const { return seats_[local_rank_]; }

  // The tickets enter the tally together. With `cut`, whatever is ready becomes a batch at once.
  void post(const Ticket* tickets, size_t count, bool cut);

  // Whether no operation waits for a ticket of this host.
  bool is_quiet() const { return !header_.has_incomplete.load(); }
  // Room for an EagerExchange.
  std::byte* eager_memory() const;

  // This rank's reading of the log; one thread at a time.
  bool has_unread() const { return header_.published.load() != seat().cursor.load(); }
  bool can_cut() const { return single_host_ && header_.has_ready.load(); }
  // Reads the next batch, cutting one if need be. Returns false if there is none.
  bool read_batch(std::vector<Ticket>& batch);

  // For the leader's Control. Taking gives up rather than wait for a rank that may be dead.
  bool try_take_ready(std::vector<Ticket>& out);
  // Returns false if the log has no room yet.
  bool try_publish(const std::vector<Ticket>& batch);
  int wake_fd() const { return wake_.get(); }
  void wake_leader() const;

 private:
  struct Header {
    std::atomic<bool> locked;
    Bell unlocked;
    alignas(kCacheLine) std::atomic<uint64_t> published;
    std::atomic<bool> has_ready;
    std::atomic<bool> has_incomplete;
    uint64_t room_until;  // no later than the slowest cursor plus the log's length
  };
  class Lock;

  bool try_lock(Duration patience);
  bool cut_locked();
  size_t room(size_t wanted);
  void append(const std::vector<Ticket>& batch);
  void ring_all();

  Header& header_;
  Seat* seats_;
  Ticket* log_;
  Tally tally_;
  int local_rank_;
  int local_size_;
  bool single_host_;
  Descriptor wake_;
  Duration spin_;
  const Health& health_;
  std::vector<Ticket> ready_;
};

}  // namespace perseus
