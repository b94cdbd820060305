#include "collectives/two_level_scatter.h"

#include <cstring>

namespace perseus {

// Each of two windows has a cell to and a cell from every host.
TwoLevelScatter::TwoLevelScatter(SharedSlots& slots, Party* network, const Topology& topology,
                                 size_t capacity)
    : slots_(slots),
      network_(network),
      topology_(topology),
      carriers_(topology.smallest_host_size()),
      cell_bytes_(capacity / (4 * topology.host_count()) / kCacheLine * kCacheLine) {
  for (int host = 0; host < topology.host_count(); ++host) {
    largest_host_ = std::max(largest_host_, topology.ranks_on(host).size());
  }
}

void TwoLevelScatter::run(const std::vector<Segment>& blocks, const Reduction& reduction) {
  const DType partial = partial_type(reduction.type, reduction.postscale);
  const size_t most_each = (largest_host_ + carriers_ - 1) / carriers_;
  Codec hop = Codec::safe(reduction);
  hop.pack = {partial, partial};
  hop.reduce.from = partial;
  const size_t room = std::min(cell_bytes_ / most_each / size_of(partial),
                               slots_.slot_bytes() / largest_host_ / size_of(reduction.type));
  const size_t step = room - room % hop.grain();
  const auto window = [&](size_t k) {
    return Window{blocks, Codec::exact(reduction), hop, step, k};
  };
  const size_t count = (longest_of(blocks) + step - 1) / step;
  Party::Exchange earlier = {};
  for (size_t k = 0; k <= count; ++k) {
    if (k < count) reduce_inside_host(window(k));
    if (network_) {
      if (k < count) add_transfers(window(k));
      network_->finish(std::exchange(earlier, network_->start()));
    }
    if (k > 0) hand_out(window(k - 1));
  }
}

// The blocks of as many hosts as fit in a slot go through shared memory together.
void TwoLevelScatter::reduce_inside_host(const Window& window) {
  const size_t width = window.codec.wire_size();
  const int hosts = topology_.host_count();
  const size_t each = std::min(window.step, longest_of(window.blocks));
  const int together = static_cast<int>(slots_.slot_bytes() / (largest_host_ * each * width));
  sources_.resize(slots_.ranks());
  for (int first = 0; first < hosts; first += together) {
    const auto for_each_block = [&](auto visit) {
      size_t offset = 0;
      for (int host = first; host < std::min(hosts, first + together); ++host) {
        const std::vector<int>& ranks = topology_.ranks_on(host);
        for (size_t local = 0; local < ranks.size(); ++local) {
          Segment stretch = window.of(ranks[local]);
          visit(stretch, offset, host, local);
          offset += stretch.count * width;
        }
      }
    };
    for_each_block([&](Segment& stretch, size_t offset, int, size_t) {
      Payload(stretch).pack({0, stretch.count}, window.codec.pack,
                            slots_.outgoing(slots_.rank()) + offset);
    });
    slots_.flip();
    for_each_block([&](Segment& stretch, size_t offset, int host, size_t local) {
      if (static_cast<int>(local % carriers_) != slots_.rank()) return;
      for (int rank = 0; rank < slots_.ranks(); ++rank)
        sources_[rank] = slots_.incoming(rank) + offset;
      const size_t before = carried(window, window.hop, host, slots_.rank(), local);
      sum_into_cell(window, stretch, network_->buffer() + cell(window, host, false) + before);
    });
  }
}

void TwoLevelScatter::sum_into_cell(const Window& window, Segment stretch, std::byte* place) {
  const Codec& hop = window.hop;
  if (hop.blocks) partial_.resize(std::max(partial_.size(), stretch.count * sizeof(float)));
  stretch.in = stretch.out = hop.blocks ? partial_.data() : place;
  combine({window.codec.reduce.from, hop.pack.from, {}, hop.reduce.op}, sources_.data(),
          slots_.ranks(), stretch.out, stretch.count);
  if (hop.blocks) hop.encode(Payload(stretch), {0, stretch.count}, topology_.host(), place);
}

void TwoLevelScatter::add_transfers(const Window& window) {
  const auto bytes_of = [&](int host) { return carried(window, window.hop, host, slots_.rank()); };
  for (int host = 0; host < topology_.host_count(); ++host) {
    network_->send(host, cell(window, host, false), bytes_of(host));
    network_->receive(host, cell(window, host, true), bytes_of(topology_.host()));
  }
}

void TwoLevelScatter::hand_out(const Window& window) {
  const int here = topology_.host(), me = slots_.rank();
  const std::vector<int>& ranks = topology_.ranks_on(here);
  sources_.resize(topology_.host_count());
  for (size_t local = me; network_ && local < ranks.size(); local += carriers_) {
    const size_t before = carried(window, window.hop, here, me, local);
    for (int host = 0; host < topology_.host_count(); ++host) {
      sources_[host] = network_->buffer() + cell(window, host, host != here) + before;
    }
    Segment result{nullptr, slots_.outgoing(me) + carried(window, window.codec, here, me, local),
                   window.of(ranks[local]).count};
    window.hop.fold_into_outputs(Payload(result), {0, result.count}, sources_.data(),
                                 topology_.host_count());
  }
  slots_.flip();
  const Segment own = window.of(topology_.rank());
  const size_t before = carried(window, window.codec, here, me % carriers_, me);
  if (own.count == 0) return;
  std::memcpy(own.out, slots_.incoming(me % carriers_) + before, window.codec.bytes_for(own.count));
}

size_t TwoLevelScatter::carried(const Window& window, const Codec& codec, int host, int carrier,
                                size_t ranks) const {
  const std::vector<int>& all = topology_.ranks_on(host);
  size_t bytes = 0;
  for (size_t local = carrier; local < std::min(ranks, all.size()); local += carriers_) {
    bytes += codec.bytes_for(window.of(all[local]).count);
  }
  return bytes;
}

size_t TwoLevelScatter::cell(const Window& window, int host, bool is_incoming) const {
  return ((window.index % 2 * 2 + is_incoming) * topology_.host_count() + host) * cell_bytes_;
}

}  // namespace perseus
