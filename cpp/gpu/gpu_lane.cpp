#include "gpu/gpu_lane.h"

#include "support/mapping.h"

namespace perseus {
namespace {

using Api = const nccl::Api&;
using nccl::Comm;

constexpr int kBytes = nccl::type_of(DType::UInt8);

// NCCL has other algorithms for small and for large sums.
constexpr size_t kWarmUpBytes[] = {64, 4 << 20};

bool are_equally_long(const std::vector<Segment>& blocks) {
  const auto is_as_long = [&](const Segment& block) { return block.count == blocks[0].count; };
  return std::all_of(blocks.begin(), blocks.end(), is_as_long);
}

// Whether NCCL can read the tensors as they are. All ranks see that alike.
bool needs_no_conversion(const Reduction& r) {
  const Wire wire = Wire::uncompressed(r);
  return !wire.encoding && wire.type == r.type && r.prescale == 1;
}

// NCCL's operation on tensors that are not packed, and what is left to scale afterwards.
std::pair<int, Scale> direct_operation(const Reduction& r) {
  const bool averages =
      r.is_native && is_float(r.type) && r.op == ReduceOp::Sum && r.postscale.divisor != 1;
  if (averages) return {nccl::kAverage, {r.postscale.factor}};
  return {nccl::op_of(r.op), r.postscale};
}

// For packing and for unpacking. Sixteen bits may hold a mean and not the sum.
std::pair<Scale, Scale> scales_of(const Reduction& r) {
  if (!Wire::is_narrow(r)) return {{r.prescale}, r.postscale};
  return {{r.prescale, r.postscale.divisor}, {r.postscale.factor}};
}

Communicators::Group group_between_hosts(bool in_two_levels) {
  return in_two_levels ? Communicators::kAcrossHosts : Communicators::kEveryone;
}

// In two levels, the blocks of the ranks that have one local rank lie together.
std::vector<Segment*> in_order(std::vector<Segment>& blocks, const Topology& t,
                               bool in_two_levels) {
  std::vector<Segment*> ordered;
  for (int i = 0; i < t.size(); ++i) {
    const int hosts = t.host_count();
    ordered.push_back(&blocks[in_two_levels ? t.ranks_on(i % hosts)[i / hosts] : i]);
  }
  return ordered;
}

}  // namespace

GpuLane::GpuLane(const LaneSetting& setting, int index)
    : setting_(setting),
      topology_(setting.topology),
      index_(index),
      stream_(setting.device.new_stream()),
      buffer_(setting.device.allocate(setting.buffer_bytes)),
      narrow_buffer_(setting.route.casts_between_levels()
                         ? setting.device.allocate(setting.buffer_bytes / 2)
                         : nullptr),
      packer_(setting.device, setting.module, setting.parts_in_flight) {}

// A compressed piece is no longer than others, as it may have to be sent again in full.
std::vector<Piece> GpuLane::cut(Collective& collective) const {
  const Reduction& r = collective.reduction;
  const size_t capacity = is_in_blocks(r) ? BlockExchange::capacity_of(setting_.buffer_bytes)
                                          : setting_.buffer_bytes / Wire::uncompressed(r).width();
  switch (collective.kind) {
    case Kind::Allgather:
      return std::vector<Piece>(longest_of(collective.blocks) > 0);
    case Kind::Alltoall:
      return std::vector<Piece>(collective.longest_send > 0);
    case Kind::ReduceScatter:
      if (can_scatter_directly(collective)) return std::vector<Piece>(1);
      return cut_side_by_side(in_order(collective.blocks, topology_, scatters_in_two_levels(r)),
                              capacity);
    default:
      const size_t unit = shares_for(r) * kernels::kRunAlignment;
      return cut_into_pieces(collective.payload, capacity - capacity % unit);
  }
}

void GpuLane::enqueue(const Collective& collective, const Piece& piece, Compress compress,
                      const std::vector<Mark>& ready) {
  const Reduction& reduction = collective.reduction;
  const bool checks = collective.payload.checks_finite();
  if (!piece.parts.empty()) {
    packer_.load(piece, reduction.type, Wire::uncompressed(reduction), checks, stream());
  }
  for (const Mark& mark : ready) setting_.device.make_wait(stream(), mark);
  if (collective.kind == Kind::Allgather) return allgather(collective);
  if (collective.kind == Kind::Alltoall) return alltoall(collective);
  if (collective.kind == Kind::ReduceScatter) return reduce_scatter(collective, piece);
  if (collective.kind == Kind::Broadcast) return broadcast(piece, collective.root);
  if (is_in_blocks(reduction)) return allreduce_in_blocks(reduction, piece);
  const bool is_flat = communicators_ && !setting_.route.two_level;
  const bool is_plain = compress == Compress::Nowhere && !checks && needs_no_conversion(reduction);
  if (is_flat && is_plain && piece.parts.size() == 1) {
    return allreduce_directly(reduction, piece.parts[0]);
  }
  allreduce(reduction, piece, compress);
}

// Ranks that started two lanes' collectives in different orders could wait for each other for ever.
// Where NCCL does not prevent that, each collective follows the one before it.
template <typename Launch>
void GpuLane::in_turn(Launch launch) {
  if (!communicators_) return;
  if (setting_.last_collective) setting_.device.make_wait(stream(), setting_.last_collective);
  launch(*communicators_);
  if (!setting_.route.orders_launches) setting_.last_collective = setting_.device.mark(stream());
}

void GpuLane::warm_up() {
  std::byte* const data = buffer_.get();
  const size_t most = std::min(kWarmUpBytes[1], setting_.buffer_bytes);
  setting_.device.driver.fill(cuda::address_of(data), 0, most, stream());
  in_turn([&](Communicators& all) {
    using C = Communicators;
    for (const C::Group group : {C::kEveryone, C::kThisHost, C::kAcrossHosts}) {
      const C::Seat seat = all.seat_in(group);
      if (seat.size == 0) continue;
      for (size_t bytes : kWarmUpBytes) {
        all.launch(group, [&](Api api, Comm comm) {
          return api.allreduce(data, data, std::min(bytes, most) / sizeof(float),
                               nccl::type_of(DType::Float32), nccl::op_of(ReduceOp::Sum), comm,
                               stream());
        });
      }
      all.launch(group, [&](Api api, Comm comm) {  // the ring, which neither sum need have taken
        return api.allgather(data + seat.index, data, 1, kBytes, comm, stream());
      });
      if (setting_.route.sends_blocks && group == group_between_hosts(setting_.route.two_level)) {
        BlockExchange::swap(all, group, data, data + seat.size, 1, stream());
      }
    }
  });
}

void GpuLane::allreduce(const Reduction& r, const Piece& piece, Compress compress) {
  const bool is_lossy = compress != Compress::Nowhere;
  const bool packs_lossy = compress == Compress::Everywhere;
  const Wire result = is_lossy ? Wire{r.compression->wire} : Wire::uncompressed(r);
  const Wire packed = packs_lossy ? result : Wire::uncompressed(r);
  const double scale = is_lossy ? r.compression->scale : 1;
  auto [before, after] = scales_of(r);
  if (packs_lossy) before.factor *= scale;
  after.divisor *= scale;

  packer_.pack(buffer_.get(), packed, before, stream());
  if (setting_.route.two_level) {
    reduce_in_two_levels(piece.count, packed, result, scale, r.op);
  } else {
    reduce_flat(buffer_.get(), buffer_.get(), piece.count, packed, nccl::op_of(r.op));
  }
  if (!is_lossy) return packer_.unpack(buffer_.get(), result, after, stream());
  packer_.unpack_if_finite((packs_lossy ? buffer_ : narrow_buffer_).get(), result, after, stream());
}

bool GpuLane::is_in_blocks(const Reduction& r) const {
  return r.block_bits() && topology_.host_count() > 1 && !Wire::is_narrow(r);
}

// The equal parts in which a piece of an allreduce is summed.
size_t GpuLane::shares_for(const Reduction& r) const {
  const size_t carriers = topology_.smallest_host_size();
  if (!is_in_blocks(r)) return carriers;
  return setting_.route.two_level ? carriers * topology_.host_count() : topology_.size();
}

BlockExchange GpuLane::exchange_for(bool in_two_levels, const Reduction& r) const {
  return {setting_.device,
          setting_.module,
          stream(),
          *communicators_,
          group_between_hosts(in_two_levels),
          packer_.launch_for(buffer_.get(), true),
          setting_.buffer_bytes,
          r.block_bits()};
}

void GpuLane::allreduce_in_blocks(const Reduction& r, const Piece& piece) {
  const Wire floats{DType::Float32};
  const size_t each = round_up(piece.count, shares_for(r) * kernels::kRunAlignment) / shares_for(r);
  packer_.pack(buffer_.get(), floats, {r.prescale}, stream());
  in_turn([&](Communicators&) {
    if (!setting_.route.two_level) return exchange_for(false, r).allreduce(0, each);
    const size_t shard = each * topology_.host_count();
    const int me = topology_.local_rank();
    scatter_in_host(shard, floats, r.op);
    if (me < topology_.smallest_host_size()) exchange_for(true, r).allreduce(me * shard, each);
    gather_in_host(buffer_.get(), shard * floats.width());
  });
  packer_.unpack(buffer_.get(), floats, r.postscale, stream());
}

void GpuLane::allreduce_directly(const Reduction& r, const Piece::Part& part) {
  const size_t skipped = part.first * size_of(r.type);
  std::byte* const out = part.segment->out + skipped;
  const auto [op, rest] = direct_operation(r);
  reduce_flat(part.segment->in + skipped, out, part.count, {r.type}, op);
  if (!rest.is_identity()) packer_.unpack(out, {r.type}, rest, stream());
}

void GpuLane::reduce_flat(const std::byte* in, std::byte* out, size_t count, const Wire& wire,
                          int op) {
  in_turn([&](Communicators& all) {
    all.launch(Communicators::kEveryone, [&](Api api, Comm comm) {
      return api.allreduce(in, out, count * wire.numbers(), nccl::type_of(wire.type), op, comm,
                           stream());
    });
  });
}

// As many ranks of each host as the smallest host has carry a shard across the network. If the two
// wires differ, a shard is scaled and narrowed on the way, and the result is in the narrow buffer.
void GpuLane::reduce_in_two_levels(size_t count, const Wire& inside, const Wire& between,
                                   double scale, ReduceOp op) {
  const size_t carriers = topology_.smallest_host_size();
  const size_t shard = round_up(count, carriers * kernels::kRunAlignment) / carriers;
  const size_t me = topology_.local_rank();
  const bool narrows = between.type != inside.type;
  std::byte* const result = (narrows ? narrow_buffer_ : buffer_).get();
  in_turn([&](Communicators& all) {
    scatter_in_host(shard, inside, op);
    if (me < carriers) {
      std::byte* const own = result + me * shard * between.width();
      if (narrows) {
        setting_.module.narrow(buffer_.get() + me * shard * inside.width(), own, shard,
                               between.type, scale, stream());
      }
      all.launch(Communicators::kAcrossHosts, [&](Api api, Comm comm) {
        return api.allreduce(own, own, shard * between.numbers(), nccl::type_of(between.type),
                             nccl::op_of(op), comm, stream());
      });
    }
    gather_in_host(result, shard * between.width());
  });
}

void GpuLane::scatter_in_host(size_t shard, const Wire& wire, ReduceOp op) {
  if (topology_.local_size() == 1) return;
  Communicators& all = *communicators_;
  const int carriers = topology_.smallest_host_size();
  const auto shard_of = [&](int rank) { return buffer_.get() + rank * shard * wire.width(); };
  const size_t count = shard * wire.numbers();
  const int type = nccl::type_of(wire.type);
  if (carriers == topology_.local_size()) {
    return all.launch(Communicators::kThisHost, [&](Api api, Comm comm) {
      return api.reduce_scatter(buffer_.get(), shard_of(topology_.local_rank()), count, type,
                                nccl::op_of(op), comm, stream());
    });
  }
  all.launch_group(Communicators::kThisHost, carriers, [&](Api api, Comm comm, int root) {
    return api.reduce(shard_of(root), shard_of(root), count, type, nccl::op_of(op), root, comm,
                      stream());
  });
}

void GpuLane::gather_in_host(std::byte* buffer, size_t shard_bytes) {
  if (topology_.local_size() == 1) return;
  Communicators& all = *communicators_;
  const int carriers = topology_.smallest_host_size();
  const auto shard_of = [&](int rank) { return buffer + rank * shard_bytes; };
  if (carriers == topology_.local_size()) {
    return all.launch(Communicators::kThisHost, [&](Api api, Comm comm) {
      return api.allgather(shard_of(topology_.local_rank()), buffer, shard_bytes, kBytes, comm,
                           stream());
    });
  }
  all.launch_group(Communicators::kThisHost, carriers, [&](Api api, Comm comm, int root) {
    return api.broadcast(shard_of(root), shard_of(root), shard_bytes, kBytes, root, comm, stream());
  });
}

void GpuLane::broadcast(const Piece& piece, int root) {
  const Piece::Part& first = piece.parts[0];
  const bool packs = piece.parts.size() > 1;
  std::byte* const data = packs ? buffer_.get() : first.segment->out + first.first;
  if (packs && topology_.rank() == root) packer_.pack(data, {}, {}, stream());
  in_turn([&](Communicators& all) {
    all.launch(Communicators::kEveryone, [&](Api api, Comm comm) {
      return api.broadcast(data, data, packs ? piece.count : first.count, kBytes, root, comm,
                           stream());
    });
  });
  if (packs && topology_.rank() != root) packer_.unpack(data, {}, {}, stream());
}

void GpuLane::allgather(const Collective& collective) {
  const std::vector<Segment>& blocks = collective.blocks;
  if (!communicators_) return copy(blocks[0].out, collective.own, blocks[0].count);
  in_turn([&](Communicators& all) {
    if (are_equally_long(blocks)) {
      return all.launch(Communicators::kEveryone, [&](Api api, Comm comm) {
        return api.allgather(collective.own, blocks[0].out, blocks[0].count, kBytes, comm,
                             stream());
      });
    }
    const int ranks = topology_.size();
    all.launch_group(Communicators::kEveryone, ranks, [&](Api api, Comm comm, int root) {
      const Segment& block = blocks[root];
      if (block.count == 0) return nccl::kSuccess;
      const std::byte* const source = root == topology_.rank() ? collective.own : block.out;
      return api.broadcast(source, block.out, block.count, kBytes, root, comm, stream());
    });
  });
}

void GpuLane::alltoall(const Collective& collective) {
  const int me = topology_.rank();
  copy(collective.blocks[me].out, collective.sends[me].in, collective.sends[me].count);
  const auto transfer = [&](Api api, Comm comm, int index) {
    const int peer = index / 2;
    const bool sends = index % 2 == 0;
    const Segment& part = (sends ? collective.sends : collective.blocks)[peer];
    if (peer == me || part.count == 0) return nccl::kSuccess;
    return sends ? api.send(part.in, part.count, kBytes, peer, comm, stream())
                 : api.receive(part.out, part.count, kBytes, peer, comm, stream());
  };
  in_turn([&](Communicators& all) {
    all.launch_group(Communicators::kEveryone, 2 * topology_.size(), transfer);
  });
}

// The blocks of a request follow each other in memory.
bool GpuLane::can_scatter_directly(const Collective& collective) const {
  const std::vector<Segment>& blocks = collective.blocks;
  return communicators_ && blocks[0].count > 0 && are_equally_long(blocks) &&
         needs_no_conversion(collective.reduction) && !is_in_blocks(collective.reduction) &&
         direct_operation(collective.reduction).second.is_identity();
}

// Where a block is shorter than the others, what happens to be in the buffer is reduced, and
// unread.
void GpuLane::reduce_scatter(const Collective& collective, const Piece& piece) {
  const Reduction& r = collective.reduction;
  const Wire wire = Wire::uncompressed(r);
  const Segment& own = collective.blocks[topology_.rank()];
  if (piece.parts.empty()) {
    const int op = direct_operation(r).first;
    return scatter_flat(collective.blocks[0].in, own.out, own.count, wire, op);
  }
  const size_t shard = piece.count / topology_.size();
  const auto [before, after] = scales_of(r);
  packer_.pack(buffer_.get(), wire, before, stream());
  if (is_in_blocks(r)) {
    scatter_in_blocks(r, shard);
  } else {
    scatter_flat(buffer_.get(), buffer_.get() + topology_.rank() * shard * wire.width(), shard,
                 wire, nccl::op_of(r.op));
  }
  for (size_t part = 0; part < piece.parts.size(); ++part) {
    if (piece.parts[part].segment != &own) continue;
    packer_.unpack_part(part, buffer_.get(), wire, after, stream());
  }
}

// Hosts of unequal sizes have ranks with no counterpart.
bool GpuLane::scatters_in_two_levels(const Reduction& r) const {
  return is_in_blocks(r) && setting_.route.two_level &&
         topology_.smallest_host_size() * topology_.host_count() == topology_.size();
}

void GpuLane::scatter_in_blocks(const Reduction& r, size_t shard) {
  in_turn([&](Communicators&) {
    if (!scatters_in_two_levels(r)) return exchange_for(false, r).reduce_scatter(0, shard);
    const size_t of_counterparts = shard * topology_.host_count();
    scatter_in_host(of_counterparts, {DType::Float32}, r.op);
    exchange_for(true, r).reduce_scatter(topology_.local_rank() * of_counterparts, shard);
  });
}

void GpuLane::scatter_flat(const std::byte* in, std::byte* out, size_t count, const Wire& wire,
                           int op) {
  in_turn([&](Communicators& all) {
    all.launch(Communicators::kEveryone, [&](Api api, Comm comm) {
      return api.reduce_scatter(in, out, count * wire.numbers(), nccl::type_of(wire.type), op, comm,
                                stream());
    });
  });
}

void GpuLane::copy(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes == 0) return;
  setting_.device.driver.copy(cuda::address_of(to), cuda::address_of(from), bytes, stream());
}

}  // namespace perseus
