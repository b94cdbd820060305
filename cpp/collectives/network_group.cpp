#include "collectives/network_group.h"

#include "support/bell.h"

namespace perseus {

void NetworkGroup::share(const std::vector<Payload>& blocks) {
  size_t total = 0;
  int largest = 0;
  for (int member = 0; member < size(); ++member) {
    total += blocks[member].count();
    if (blocks[member].count() > blocks[largest].count()) largest = member;
  }
  if (total == blocks[largest].count()) return broadcast(blocks[largest], largest);
  if (party_.is_small(total) && total <= party_.capacity()) return share_small(blocks);
  share_in_windows(blocks, blocks[largest].count());
}

void NetworkGroup::share_small(const std::vector<Payload>& blocks) {
  const auto block_at = [&](int place) -> auto& { return blocks[party_.member_at(place)]; };
  std::vector<size_t> offsets{0};
  for (int place = 0; place < size(); ++place)
    offsets.push_back(offsets.back() + block_at(place).count());
  block_at(0).read({0, offsets[1]}, party_.buffer());
  party_.finish(party_.disseminate([&](int place) { return offsets[place]; }));
  for (int place = 1; place < size(); ++place) {
    block_at(place).write({0, block_at(place).count()}, party_.buffer() + offsets[place]);
  }
}

// One window is on the network while the next is read and the last is written.
void NetworkGroup::share_in_windows(const std::vector<Payload>& blocks, size_t longest) {
  const size_t step = party_.capacity() / (2 * size());
  const auto cell = [&](size_t k, int member) { return (k % 2 * size() + member) * step; };
  const int me = party_.me();
  const auto start = [&](size_t k) {
    const Range own = blocks[me].window(k * step, step);
    blocks[me].read(own, party_.buffer() + cell(k, me));
    for (int member = 0; member < size(); ++member) {
      party_.send(member, cell(k, me), own.count);
      party_.receive(member, cell(k, member), blocks[member].window(k * step, step).count);
    }
    return party_.start();
  };
  Party::Exchange current = start(0);
  for (size_t k = 0; k * step < longest; ++k) {
    party_.finish(std::exchange(current, start(k + 1)));  // which is empty after the last
    for (int member = 0; member < size(); ++member) {
      const Range window = blocks[member].window(k * step, step);
      if (member != me) blocks[member].write(window, party_.buffer() + cell(k, member));
    }
  }
}

// Pieces flow down a tree. A long block takes a chain, in which each link carries it once.
void NetworkGroup::broadcast(const Payload& block, int root) {
  const size_t step = std::min(Transfer::kMostBytes, party_.capacity() / 4);
  const size_t pieces = (block.count() + step - 1) / step;
  const bool is_long = pieces >= static_cast<size_t>(size());
  const int children = is_long ? 1 : party_.is_small(block.count() * size()) ? Party::kRadix : 2;
  const int place = (party_.me() - root + size()) % size();

  // By the time that a cell is received into again, FIFO order has ended the sends from it.
  const size_t cells = party_.capacity() / step, ahead = cells / 2 - 1;
  std::vector<Party::Exchange> ends(cells);
  const auto piece = [&](size_t k) { return block.window(k * step, step); };
  const auto receive = [&](size_t k) {
    party_.receive(((place - 1) / children + root) % size(), k % cells * step, piece(k).count);
    ends[k % cells] = party_.start();
  };
  for (size_t k = 0; k < ahead && place > 0; ++k) receive(k);
  for (size_t k = 0; k < pieces; ++k) {
    std::byte* const cell = party_.buffer() + k % cells * step;
    if (place > 0) receive(k + ahead);
    party_.finish(ends[k % cells]);
    if (place == 0) block.read(piece(k), cell);
    for (int child = children * place + 1; child <= children * (place + 1) && child < size();
         ++child) {
      party_.send((child + root) % size(), k % cells * step, piece(k).count);
    }
    ends[k % cells] = party_.start();
    if (place > 0) block.write(piece(k), cell);
  }
  party_.exchange();
}

size_t NetworkGroup::cell_bytes() const {
  return party_.capacity() / (2 * size()) / kCacheLine * kCacheLine;
}

void NetworkGroup::swap_cells(const Lengths& sent, const Lengths& received) {
  for (int member = 0; member < size(); ++member) {
    party_.send(member, member * cell_bytes(), sent[member]);
    party_.receive(member, (size() + member) * cell_bytes(), received[member]);
  }
  party_.exchange();
}

}  // namespace perseus
