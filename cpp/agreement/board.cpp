#include "agreement/board.h"

#include <sys/eventfd.h>
#include <sys/mman.h>

#include "support/mapping.h"

namespace perseus {
namespace {

size_t seats_end(int local_size) {
  return kPage + round_up(local_size * sizeof(Board::Seat), kPage);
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
  return seats_end(local_size) + kLogLength * sizeof(Ticket) + Tally::bytes_needed(local_size);
}

Board::Board(std::byte* memory, const Topology& topology, int wake_fd, Duration spin,
             const Health& health)
    : header_(*reinterpret_cast<Header*>(memory)),
      seats_(reinterpret_cast<Seat*>(memory + kPage)),
      log_(reinterpret_cast<Ticket*>(memory + seats_end(topology.local_size()))),
      tally_(reinterpret_cast<std::byte*>(log_ + kLogLength), topology.local_size()),
      local_rank_(topology.local_rank()),
      local_size_(topology.local_size()),
      single_host_(topology.host_count() == 1),
      wake_(Descriptor::duplicate(wake_fd)),
      spin_(spin),
      health_(health) {
#ifdef MADV_POPULATE_WRITE
  // Or memory would seem to leak for the log's first lap. Older kernels refuse, which is harmless.
  madvise(log_, kLogLength * sizeof(Ticket), MADV_POPULATE_WRITE);
#endif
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
    if (!tally_.has_ready()) return;
    if (cut && single_host_) {
      cut_locked();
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
    {
      Lock lock(*this);
      if (!has_unread() && tally_.has_ready()) cut_locked();
    }
    ring_all();
  }
  if (!has_unread()) return false;
  const uint64_t start = cursor_.load();
  uint64_t cursor = start;
  batch.clear();
  do {
    batch.push_back(log_[cursor++ % kLogLength]);
  } while (!(batch.back().flags & Ticket::kEndOfBatch));
  cursor_.store(cursor);
  if (header_.published.load() - start > kLogLength) {
    throw JobError("too many operations are waiting to be run");
  }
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

void Board::publish(const std::vector<Ticket>& batch) {
  append(batch);
  ring_all();
}

void Board::wake_leader() const { eventfd_write(wake_.get(), 1); }

void Board::cut_locked() {
  ready_.clear();
  tally_.take_ready(ready_);
  append(ready_);
  header_.has_ready.store(false);
}

void Board::append(const std::vector<Ticket>& batch) {
  uint64_t end = header_.published.load();
  for (Ticket ticket : batch) {
    ticket.flags &= ~uint64_t{Ticket::kEndOfBatch};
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
