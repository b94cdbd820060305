#include "gpu/route.h"

#include <cstdlib>
#include <map>

#include "support/serial.h"

namespace perseus {
namespace {

// What NCCL's network proxy takes of /dev/shm, for each rank and communicator that spans hosts.
constexpr uint64_t kProxyBytes = 33 << 20;

// What a rank tells the others.
struct Card {
  // Two ranks share a GPU if they have either in common: containers on one machine may pass for
  // different hosts, and the MIG slices of one GPU differ in their UUIDs.
  std::string uuid;
  std::string slot;
  int nccl_version;  // 0: it has none
  LaunchOrder order;
  uint64_t free_shared_memory;
};

std::vector<Card> exchange_cards(Lane& lane, const Card& own) {
  Writer writer;
  writer.text(own.uuid);
  writer.text(own.slot);
  writer.number(own.nccl_version);
  writer.number(own.order);
  writer.number(own.free_shared_memory);
  std::vector<Card> cards;
  for (const std::string& message : lane.gather(writer.bytes())) {
    Reader in(message);
    cards.push_back(
        {in.text(), in.text(), in.number<int>(), in.number<LaunchOrder>(), in.number<uint64_t>()});
  }
  return cards;
}

// Empty if there is none.
std::string obstacle_to_nccl(const std::vector<Card>& cards, const Topology& topology) {
  std::map<std::string, int> first_user;
  for (int rank = 0; rank < topology.size(); ++rank) {
    const int other = std::min(first_user.try_emplace(cards[rank].uuid, rank).first->second,
                               first_user.try_emplace(cards[rank].slot, rank).first->second);
    if (other != rank) {
      return topology.who(rank) + " shares a GPU with rank " +
             std::to_string(topology.job_rank(other)) +
             ". NCCL needs one for each rank: torch.cuda.set_device(hvd.local_rank())";
    }
  }
  for (int rank = 0; rank < topology.size(); ++rank) {
    if (cards[rank].nccl_version == 0) {
      return topology.who(rank) +
             " has no libnccl.so.2. Install nvidia-nccl-cu12 or -cu13 with pip or nccl with "
             "conda, or name the file in PERSEUS_NCCL_LIBRARY";
    }
  }
  return "";
}

// Half of what is free is left to others, such as the workers of a data loader.
int lanes_that_fit(const std::vector<Card>& cards, const Topology& topology, int most,
                   bool two_level) {
  uint64_t lanes = most;
  for (int rank = 0; rank < topology.size(); ++rank) {
    const uint64_t neighbours = topology.ranks_on(topology.host_of(rank)).size();
    const uint64_t room = cards[rank].free_shared_memory / 2 / (neighbours * kProxyBytes);
    lanes = std::min(lanes, room - (two_level && room > 0));  // where the first lane has two
  }
  return std::max(static_cast<int>(lanes), 1);
}

GpuRoute route_over_nccl(const std::vector<Card>& cards, const Topology& topology, int most_lanes,
                         const GpuOptions& options) {
  const bool two_level =
      options.two_level && 1 < topology.host_count() && topology.host_count() < topology.size();
  GpuRoute route{GpuRoute::kNccl, nccl::in_words(cards[0].nccl_version), two_level};
  route.two_networks = options.two_networks && topology.host_count() > 1;
  route.sends_blocks = options.sends_blocks && topology.host_count() > 1;
  LaunchOrder order = LaunchOrder::InForce;
  for (int rank = 0; rank < topology.size(); ++rank) {
    if (cards[rank].nccl_version != cards[0].nccl_version) {
      throw GpuError(topology.who(0) + " has " + route.words + ", but " + topology.who(rank) +
                     " has " + nccl::in_words(cards[rank].nccl_version));
    }
    order = std::min(order, cards[rank].order);
  }
  route.lanes = most_lanes;
  if (options.fits_lanes && !route.two_networks) {
    // One communicator fills the links inside a host, and lanes that take turns gain nothing.
    const bool gains = topology.host_count() > 1 && order != LaunchOrder::Unavailable;
    route.lanes = gains ? lanes_that_fit(cards, topology, most_lanes, two_level) : 1;
    route.is_short_of_shared_memory = gains && route.lanes < most_lanes;
  }
  route.orders_launches =
      order == LaunchOrder::InForce || (order == LaunchOrder::Available && route.lanes > 1);
  return route;
}

}  // namespace

GpuRoute agree_on_route(Lane& lane, const Device& device, int most_lanes, const GpuOptions& options,
                        std::optional<nccl::Api>& api) {
  const Topology& topology = lane.topology();
  if (options.transport == GpuTransport::Cpu) {
    return {GpuRoute::kCpuReduce, "PERSEUS_GPU_TRANSPORT is cpu"};
  }
  if (topology.size() == 1) return {GpuRoute::kAlone, ""};

  const NcclEnvironment environment = options.prepare_nccl();
  api = nccl::find(environment.search);
  const int version = api ? api->version : 0;
  // Ranks that have NCCL take them for different hosts can share a GPU, if only in a test.
  const char* const given_id = std::getenv("NCCL_HOSTID");
  const std::string host_id = given_id ? given_id : "";
  const bool can_order = version >= nccl::kFirstToOrderLaunches &&
                         device.driver.version >= nccl::kFirstDriverToOrderLaunches;
  const Card own{device.uuid() + host_id,
                 std::to_string(topology.host()) + " " + device.bus_id() + host_id, version,
                 can_order ? environment.order : LaunchOrder::Unavailable,
                 environment.free_shared_memory};
  const std::vector<Card> cards = exchange_cards(lane, own);
  const std::string obstacle = obstacle_to_nccl(cards, topology);
  if (obstacle.empty()) return route_over_nccl(cards, topology, most_lanes, options);
  if (options.transport == GpuTransport::Nccl) {
    throw GpuError("PERSEUS_GPU_TRANSPORT is nccl, but " + obstacle);
  }
  return {GpuRoute::kCpuReduce, obstacle};
}

}  // namespace perseus
