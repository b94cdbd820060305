#include "collectives/lane.h"

#include <numeric>

#include "support/hash.h"

namespace perseus {
namespace {

Segment bytes_at(void* data, size_t count) {
  return {nullptr, static_cast<std::byte*>(data), count};
}

}  // namespace

Lane::Lane(const Topology& topology, SharedSlots slots, std::shared_ptr<Transport> transport,
           bool two_level)
    : topology_(topology), transport_(std::move(transport)), two_level_(two_level), host_(slots) {
  if (!transport_) return;
  std::vector<int> members;
  if (!two_level_) {
    members.resize(topology.size());
    std::iota(members.begin(), members.end(), 0);
  } else if (topology.local_rank() < topology.smallest_host_size()) {
    for (int host = 0; host < topology.host_count(); ++host) {
      members.push_back(topology.ranks_on(host)[topology.local_rank()]);
    }
  }
  if (!members.empty()) network_.emplace(*transport_, std::move(members), topology.rank());
}

void Lane::allreduce(const Payload& payload, Reduction reduction, Compress where) {
  // A 16-bit tensor is not compressed, but its FP32 partial sums are, between hosts.
  const auto between_hosts = where == Compress::Nowhere ? std::nullopt : reduction.compression;
  const bool flat = transport_ && !two_level_;
  const bool first_hop_compressed =
      flat ? where != Compress::Nowhere : where == Compress::Everywhere;
  if (!first_hop_compressed || reduction.type != DType::Float32) reduction.compression.reset();
  if (flat) return network_->allreduce(payload, reduction);
  if (!transport_) return host_.allreduce(payload, reduction);

  const HostGroup::Bridge bridge{topology_.smallest_host_size(),
                                 [&](Segment& slice, DType type, size_t chunk, bool is_scaled) {
                                   Reduction hop{type, reduction.op};
                                   hop.compression = between_hosts;
                                   if (is_scaled) hop.compression->scale = 1;
                                   hop.identity = Hash(reduction.identity).add(chunk).value();
                                   Payload partial;
                                   partial.add(slice);
                                   network_->allreduce(partial, hop);
                                 }};
  host_.allreduce(payload, reduction, &bridge);
}

void Lane::share(const std::vector<Payload>& blocks) {
  if (!transport_) return host_.share(blocks);
  if (!two_level_) return network_->share(blocks);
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
  if (topology_.local_rank() == 0) network_->share(by_host);
  host_.share(foreign);
}

void Lane::share(std::vector<Segment> blocks) {
  std::vector<Payload> payloads(blocks.size());
  for (size_t rank = 0; rank < blocks.size(); ++rank) payloads[rank].add(blocks[rank]);
  share(payloads);
}

std::vector<uint64_t> Lane::gather(uint64_t number) {
  std::vector<uint64_t> numbers(topology_.size(), number);
  std::vector<Segment> blocks;
  for (uint64_t& each : numbers) blocks.push_back(bytes_at(&each, sizeof each));
  share(std::move(blocks));
  return numbers;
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

void Lane::abort() {
  if (transport_) transport_->abort();
}

}  // namespace perseus
