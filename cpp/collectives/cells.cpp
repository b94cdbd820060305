#include "collectives/cells.h"

#include <cstring>

namespace perseus {

void Cells::alltoall(const std::vector<Segment>& sends, const std::vector<Segment>& receives,
                     size_t longest) {
  const int members = static_cast<int>(sends.size());
  const size_t step = cell_bytes();
  Lengths sent(members), received(members);
  for (size_t first = 0; first < longest; first += step) {
    for (int member = 0; member < members; ++member) {
      const Segment send = stretch_of(sends[member], first, step);
      if (send.count > 0) std::memcpy(cell_to(member), send.in, send.count);
      sent[member] = send.count;
      received[member] = stretch_of(receives[member], first, step).count;
    }
    swap_cells(sent, received);
    for (int member = 0; member < members; ++member) {
      if (received[member] == 0) continue;
      std::memcpy(receives[member].out + first, cell_from(member), received[member]);
    }
  }
}

void Cells::reduce_scatter(const std::vector<Segment>& blocks, const Reduction& reduction) {
  const int members = static_cast<int>(blocks.size());
  const Codec codec = Codec::safe(reduction);
  const size_t width = size_of(reduction.type);
  const size_t step = cell_bytes() / width / codec.grain() * codec.grain();
  Lengths sent(members);
  std::vector<const std::byte*> sources(members);
  const bool packs_own = reduction.prescale != 1 || codec.blocks;  // or it is read where it lies
  for (size_t first = 0, longest = longest_of(blocks); first < longest; first += step) {
    for (int member = 0; member < members; ++member) {
      Segment send = stretch_of(blocks[member], first, step, width);
      sent[member] = codec.bytes_for(send.count);
      if (member == own_index() && !packs_own) continue;
      codec.encode(Payload(send), {0, send.count}, own_index(), cell_to(member));
    }
    Segment own = stretch_of(blocks[own_index()], first, step, width);
    swap_cells(sent, Lengths(members, codec.bytes_for(own.count)));
    for (int member = 0; member < members; ++member) sources[member] = cell_from(member);
    if (!packs_own) sources[own_index()] = own.in;
    codec.fold_into_outputs(Payload(own), {0, own.count}, sources.data(), members);
  }
}

}  // namespace perseus
