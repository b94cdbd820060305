#include "gpu/block_exchange.h"

#include "support/mapping.h"

namespace perseus {

BlockExchange::BlockExchange(Device& device, const KernelModule& module, cuda::Stream stream,
                             Communicators& communicators, Communicators::Group group,
                             kernels::Launch table, size_t buffer_bytes, int bits)
    : device_(device),
      module_(module),
      stream_(stream),
      communicators_(communicators),
      group_(group),
      seat_(communicators.seat_in(group)),
      table_(table),
      wire_(static_cast<std::byte*>(table.buffer) + capacity_of(buffer_bytes) * sizeof(float)),
      bits_(bits) {}

void BlockExchange::reduce_scatter(size_t first, size_t each) {
  const size_t bytes = bytes_for(each), own = seat_.index * bytes;
  std::byte* const inbox = wire_ + seat_.size * bytes;
  encode(launch_for(first, each, seat_.size, wire_), seat_.index);
  device_.driver.copy(cuda::address_of(inbox + own), cuda::address_of(wire_ + own), bytes, stream_);
  swap(communicators_, group_, wire_, inbox, bytes, stream_);
  decode(launch_for(first + seat_.index * each, each, seat_.size, inbox), seat_.size);
}

// Two members send each other everything, which is as many bytes, and is rounded once.
void BlockExchange::allreduce(size_t first, size_t each) {
  const int me = seat_.index;
  if (seat_.size == 2) {
    encode(launch_for(first, 2 * each, 1, wire_ + me * bytes_for(2 * each)), me);
    share(bytes_for(2 * each));
    return decode(launch_for(first, 2 * each, 2, wire_), 2);
  }
  reduce_scatter(first, each);
  encode(launch_for(first + me * each, each, 1, wire_ + me * bytes_for(each)), seat_.size);
  share(bytes_for(each));
  decode(launch_for(first, each, seat_.size, wire_), 1);
}

void BlockExchange::swap(Communicators& communicators, Communicators::Group group,
                         const std::byte* out, std::byte* in, size_t bytes_each,
                         cuda::Stream stream) {
  const Communicators::Seat seat = communicators.seat_in(group);
  const auto transfer = [&](const nccl::Api& api, nccl::Comm comm, int index) {
    const int peer = index / 2, type = nccl::type_of(DType::UInt8);
    if (peer == seat.index) return nccl::kSuccess;
    return index % 2 == 0
               ? api.send(out + peer * bytes_each, bytes_each, type, peer, comm, stream)
               : api.receive(in + peer * bytes_each, bytes_each, type, peer, comm, stream);
  };
  communicators.launch_group(group, 2 * seat.size, transfer);
}

void BlockExchange::share(size_t bytes_each) {
  communicators_.launch(group_, [&](const nccl::Api& api, nccl::Comm comm) {
    return api.allgather(wire_ + seat_.index * bytes_each, wire_, bytes_each,
                         nccl::type_of(DType::UInt8), comm, stream_);
  });
}

size_t BlockExchange::bytes_for(size_t count) const {
  return round_up(count * bits_ / 8 + count / block::kValues * sizeof(uint16_t), 16);
}

kernels::Launch BlockExchange::launch_for(size_t first, size_t each, int slices,
                                          std::byte* wire) const {
  kernels::Launch launch = table_;
  launch.wire.data = wire;
  launch.wire.first = first;
  launch.wire.count = slices;
  launch.wire.blocks_each = each / block::kValues;
  launch.wire.bytes_each = bytes_for(each);
  return launch;
}

void BlockExchange::encode(kernels::Launch launch, int turn) const {
  launch.wire.turn = turn;
  module_.encode(launch, bits_, stream_);
}

void BlockExchange::decode(kernels::Launch launch, int summed) const {
  launch.wire.summed = summed;
  module_.decode(launch, bits_, stream_);
}

}  // namespace perseus
