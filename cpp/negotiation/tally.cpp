#include "negotiation/tally.h"

#include <stdexcept>

#include "support/mapping.h"

namespace perseus {
namespace {

// Every voter may be waiting on names of its own. One share more is for events.
size_t row_count(int voters) { return (voters + 1) * kMostPending; }

}  // namespace

size_t Tally::bytes_needed(int voters) {
  return round_up(sizeof(Header) + row_count(voters) * sizeof(Row), kAlignment);
}

Tally::Tally(std::byte* memory, int voters, Quorum quorum)
    : header_(*reinterpret_cast<Header*>(memory)),
      rows_(reinterpret_cast<Row*>(memory + sizeof(Header))),
      voters_(voters),
      quorum_(quorum) {}

void Tally::add(const Ticket& ticket) {
  if (ticket.flags & Ticket::kImmediate) return make_ready(allocate(ticket));

  Index* link = &header_.chains[ticket.key % kChains];
  while (*link != kNone && rows_[*link].ticket.key != ticket.key) link = &rows_[*link].next;
  const bool is_operation = ticket.key >= Ticket::kEventCount;
  if (*link == kNone) {
    *link = allocate(ticket);
    header_.incomplete += is_operation;
  }
  const Index index = *link;
  Row& row = rows_[index];

  if (ticket.signature != row.ticket.signature) {
    if (!(ticket.flags & Ticket::kSupersedes)) {
      row.ticket.flags |= Ticket::kMismatch;
    } else if (ticket.signature > row.ticket.signature) {
      row = {ticket, 0, row.next};
    } else {
      return;
    }
  }
  row.ticket.flags |= ticket.flags;
  if (++row.votes < (ticket.*quorum_ ? ticket.*quorum_ : voters_)) return;
  *link = row.next;
  header_.incomplete -= is_operation;
  make_ready(index);
}

void Tally::take_ready(std::vector<Ticket>& out, size_t most) {
  for (; most > 0 && has_ready(); --most) {
    const Index index = header_.first_ready;
    out.push_back(rows_[index].ticket);
    header_.first_ready = rows_[index].next;
    rows_[index].next = header_.first_free;
    header_.first_free = index;
  }
}

Tally::Index Tally::allocate(const Ticket& ticket) {
  Index index = header_.first_free;
  if (index != kNone) {
    header_.first_free = rows_[index].next;
  } else if (header_.highest_used + 1 < row_count(voters_)) {
    index = ++header_.highest_used;
  } else {
    throw std::runtime_error("too many operations are waiting for negotiation");
  }
  rows_[index] = {ticket, 0, kNone};
  return index;
}

void Tally::make_ready(Index index) {
  rows_[index].next = kNone;
  (has_ready() ? rows_[header_.last_ready].next : header_.first_ready) = index;
  header_.last_ready = index;
}

}  // namespace perseus
