#include "negotiation/board.h"

#include <sys/eventfd.h>

#include "negotiation/eager.h"
#include "support/mapping.h"

namespace perseus {
namespace {

size_t seats_end(int local_size) {
  return kAlignment + round_up(local_size * sizeof(Board::Seat), kAlignment);
}

size_t tally_end(int local_size) {
  return seats_end(local_size) + Board::kLogLength * sizeof(Ticket) +
         Tally::bytes_needed(local_size);
}

}  // namespace

// Unlike a pthread mutex, this lets a waiter go when the job fails, as the holder may have died.
class Board::Lock {
 public:
  explicit Lock(Board& board) : header_(board.header_) {
    while (!board.try_lock(kWatchInterval)) board.health_.check();
  }
  Lock(Board& board, std::adopt_lock_t) : header_(board.header_) {}
  ~Lock() {
    header_.locked.store(false);
    header_.unlocked.ring(1);
  }

 private:
  Header& header_;
};

size_t Board::bytes_needed(int local_size) {
  return tally_end(local_size) + EagerExchange::bytes_needed(local_size);
}

std::byte* Board::eager_memory() const {
  return reinterpret_cast<std::byte*>(&header_) + tally_end(local_size_);
}

Board::Board(std::byte* memory, const Topology& topology, int wake_fd, Duration spin,
             const Health& health)
    : header_(*reinterpret_cast<Header*>(memory)),
      seats_(reinterpret_cast<Seat*>(memory + kAlignment)),
      log_(reinterpret_cast<Ticket*>(memory + seats_end(topology.local_size()))),
      tally_(reinterpret_cast<std::byte*>(log_ + kLogLength), topology.local_size(),
             &Ticket::ranks_needed),
      local_rank_(topology.local_rank()),
      local_size_(topology.local_size()),
      single_host_(topology.host_count() == 1),
      wake_(Descriptor::duplicate(wake_fd)),
      spin_(spin),
      health_(health) {
  populate(log_, kLogLength * sizeof(Ticket));  // or memory would seem to leak for its first lap
}

bool Board::try_lock(Duration patience) {
  while (header_.locked.exchange(true)) {
    const uint32_t seen = header_.unlocked.peek();
    if (header_.locked.load() && !header_.unlocked.wait(seen, spin_, patience)) return false;
  }
  return true;
}

void Board::post(const Ticket* tickets, size_t count, bool cut) {
  {
    Lock lock(*this);
    const bool had_ready = tally_.has_ready();
    for (size_t i = 0; i < count; ++i) tally_.add(tickets[i]);
    header_.has_incomplete.store(tally_.has_incomplete(), std::memory_order_relaxed);
    if (!tally_.has_ready()) return;
    if (cut && single_host_) {
      if (!cut_locked()) return;
    } else if (had_ready) {
      return;  // whoever came first has rung
    } else {
      header_.has_ready.store(true);
    }
  }
  single_host_ ? ring_all() : wake_leader();
}

bool Board::read_batch(std::vector<Ticket>& batch) {
  if (!has_unread() && can_cut()) {
    bool has_cut;
    {
      Lock lock(*this);
      has_cut = !has_unread() && tally_.has_ready() && cut_locked();
    }
    if (has_cut) ring_all();
  }
  if (!has_unread()) return false;
  uint64_t cursor = seat().cursor.load();
  batch.clear();
  do {
    batch.push_back(log_[cursor++ % kLogLength]);
  } while (!(batch.back().flags & Ticket::kEndOfBatch));
  seat().cursor.store(cursor);
  return true;
}

bool Board::try_take_ready(std::vector<Ticket>& out) {
  if (!header_.has_ready.load()) return true;
  if (!try_lock(kWatchInterval)) return false;
  Lock lock(*this, std::adopt_lock);
  tally_.take_ready(out);
  header_.has_ready.store(false);
  return true;
}

bool Board::try_publish(const std::vector<Ticket>& batch) {
  if (room(batch.size()) < batch.size()) return false;
  append(batch);
  ring_all();
  return true;
}

void Board::wake_leader() const { eventfd_write(wake_.get(), 1); }

// What finds no room is cut by the slowest rank, when that has caught up.
bool Board::cut_locked() {
  ready_.clear();
  header_.has_ready.store(true);
  tally_.take_ready(ready_, room(kMostPending / 2));
  if (ready_.empty()) return false;
  append(ready_);
  header_.has_ready.store(tally_.has_ready());
  return true;
}

size_t Board::room(size_t wanted) {
  const uint64_t published = header_.published.load();
  if (header_.room_until < published + wanted) {
    uint64_t slowest = published;
    for (int rank = 0; rank < local_size_; ++rank) {
      slowest = std::min(slowest, seats_[rank].cursor.load());
    }
    header_.room_until = slowest + kLogLength;
  }
  return header_.room_until - published;
}

void Board::append(const std::vector<Ticket>& batch) {
  uint64_t end = header_.published.load();
  for (Ticket ticket : batch) {
    ticket.flags &= ~uint32_t{Ticket::kEndOfBatch};
    log_[end++ % kLogLength] = ticket;
  }
  log_[(end - 1) % kLogLength].flags |= Ticket::kEndOfBatch;
  header_.published.store(end);
}

void Board::ring_all() {
  for (Seat* seat = seats_; seat != seats_ + local_size_; ++seat) {
    seat->attending.load() > 0 ? seat->callers.ring() : seat->workers.ring(1);
  }
}

}  // namespace perseus
