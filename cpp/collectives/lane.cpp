#include "collectives/lane.h"

#include <cstring>
#include <utility>

namespace perseus {
namespace {

Segment bytes_at(void* data, size_t count) {
  return {nullptr, static_cast<std::byte*>(data), count};
}

}  // namespace

Lane::Lane(const Topology& topology, SharedSlots slots, std::unique_ptr<Exchanger> exchanger,
           bool two_level)
    : topology_(topology),
      exchanger_(std::move(exchanger)),
      two_level_(two_level && topology.host_count() < topology.size()),
      host_(slots) {
  if (!exchanger_) return;
  const int me = topology.job_rank(topology.rank());
  std::vector<int> all;
  for (int rank = 0; rank < topology.size(); ++rank) all.push_back(topology.job_rank(rank));
  everyone_.emplace(*exchanger_, all, me);
  if (!two_level_) return;
  if (topology.local_rank() < topology.smallest_host_size()) {
    std::vector<int> carriers;
    for (int host = 0; host < topology.host_count(); ++host) {
      carriers.push_back(topology.job_rank(topology.ranks_on(host)[topology.local_rank()]));
    }
    carriers_.emplace(*exchanger_, std::move(carriers), me);
  }
  two_levels_.emplace(host_.slots(), carriers_ ? &carriers_->pipeline() : nullptr, topology,
                      exchanger_->capacity());
  scatter_.emplace(host_.slots(), carriers_ ? &carriers_->party() : nullptr, topology,
                   exchanger_->capacity());
}

void Lane::allreduce(const Payload& payload, Reduction reduction, Compress where) {
  if (where == Compress::Nowhere) reduction.compression.reset();
  // A tensor of 16 bits may not shrink, but its FP32 partial sums do, between hosts.
  const Reduction between_hosts = reduction;
  const bool is_flat = exchanger_ && !two_level_;
  const bool casts_in_host = where == Compress::Everywhere && !reduction.block_bits();
  if (!reduction.shrinks() || !(is_flat || casts_in_host)) reduction.compression.reset();
  if (!exchanger_) return host_.allreduce(payload, reduction);

  const auto reduce = [&](const Payload& laid_out) {
    is_flat ? everyone_->pipeline().allreduce(laid_out, reduction)
            : two_levels_->allreduce(laid_out, reduction, between_hosts.compression);
  };
  (is_flat ? reduction : between_hosts).block_bits() ? reduce(payload.in_blocks())
                                                     : reduce(payload);
}

void Lane::share(const std::vector<Payload>& blocks) {
  if (!exchanger_) return host_.share(blocks);
  if (!two_level_) return everyone_->share(blocks);
  share_in_two_levels(blocks);
}

// Inside each host, then among the leaders, who pass on what came from elsewhere.
void Lane::share_in_two_levels(const std::vector<Payload>& blocks) {
  std::vector<Payload> local;
  std::vector<Payload> by_host(topology_.host_count());
  std::vector<Payload> foreign(topology_.local_size());
  for (int rank = 0; rank < topology_.size(); ++rank) {
    by_host[topology_.host_of(rank)].add(blocks[rank]);
    if (topology_.host_of(rank) == topology_.host()) {
      local.push_back(blocks[rank]);
    } else {
      foreign[0].add(blocks[rank]);
    }
  }
  host_.share(local);
  if (topology_.local_rank() == 0) carriers_->share(by_host);
  host_.share(foreign);
}

void Lane::share(std::vector<Segment> blocks) {
  std::vector<Payload> payloads(blocks.size());
  for (size_t rank = 0; rank < blocks.size(); ++rank) payloads[rank].add(blocks[rank]);
  share(payloads);
}

void Lane::alltoall(std::vector<Segment> sends, std::vector<Segment> receives, size_t longest) {
  const Segment own = std::exchange(sends[topology_.rank()], {});
  const Segment own_place = std::exchange(receives[topology_.rank()], {});
  if (own.count > 0) std::memcpy(own_place.out, own.in, own.count);
  std::vector<Segment> local_sends, local_receives;
  for (int rank : topology_.ranks_on(topology_.host())) {
    local_sends.push_back(std::exchange(sends[rank], {}));
    local_receives.push_back(std::exchange(receives[rank], {}));
  }
  if (topology_.local_size() > 1) host_.alltoall(local_sends, local_receives, longest);
  if (everyone_) everyone_->alltoall(sends, receives, longest);
}

void Lane::reduce_scatter(const std::vector<Segment>& blocks, Reduction reduction) {
  if (!exchanger_ || !(reduction.shrinks() || two_level_)) reduction.compression.reset();
  if (!exchanger_) return host_.reduce_scatter(blocks, reduction);
  if (!two_level_) return everyone_->reduce_scatter(blocks, reduction);
  scatter_->run(blocks, reduction);
}

std::vector<uint64_t> Lane::gather(const std::vector<uint64_t>& numbers) {
  const size_t count = numbers.size();
  std::vector<uint64_t> all(topology_.size() * count);
  std::copy(numbers.begin(), numbers.end(), &all[topology_.rank() * count]);
  std::vector<Segment> blocks;
  for (size_t at = 0; at < all.size(); at += count) {
    blocks.push_back(bytes_at(&all[at], count * sizeof(uint64_t)));
  }
  share(std::move(blocks));
  return all;
}

std::vector<std::string> Lane::gather(const std::string& message) {
  std::vector<std::string> messages;
  for (uint64_t length : gather(message.size())) messages.emplace_back(length, '\0');
  messages[topology_.rank()] = message;
  std::vector<Segment> blocks;
  for (std::string& each : messages) blocks.push_back(bytes_at(each.data(), each.size()));
  share(std::move(blocks));
  return messages;
}

}  // namespace perseus
