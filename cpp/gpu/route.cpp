#include "gpu/route.h"

#include <cstdlib>
#include <map>

#include "support/serial.h"

namespace perseus {
namespace {

// What a rank tells the others.
struct Card {
  std::string gpu;
  int nccl_version;  // 0: it has none
  bool orders_launches;
  bool wants_two_levels;
};

std::vector<Card> exchange_cards(Lane& lane, const Card& own) {
  Writer writer;
  writer.text(own.gpu);
  writer.number(own.nccl_version);
  writer.number(own.orders_launches);
  writer.number(own.wants_two_levels);
  std::vector<Card> cards;
  for (const std::string& message : lane.gather(writer.bytes())) {
    Reader in(message);
    cards.push_back({in.text(), in.number<int>(), in.number<bool>(), in.number<bool>()});
  }
  return cards;
}

// Empty if there is none.
std::string obstacle_to_nccl(const std::vector<Card>& cards, const Topology& topology) {
  std::map<std::string, int> first_user;
  for (int rank = 0; rank < topology.size(); ++rank) {
    const int other = first_user.try_emplace(cards[rank].gpu, rank).first->second;
    if (other != rank) {
      return topology.who(rank) + " shares a GPU with rank " + std::to_string(other) +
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

Route route_over_nccl(const std::vector<Card>& cards, const Topology& topology) {
  Route route{Route::kNccl, nccl::in_words(cards[0].nccl_version), false, true};
  for (int rank = 0; rank < topology.size(); ++rank) {
    if (cards[rank].nccl_version != cards[0].nccl_version) {
      throw GpuError(topology.who(0) + " has " + route.words + ", but " + topology.who(rank) +
                     " has " + nccl::in_words(cards[rank].nccl_version));
    }
    route.two_level |= cards[rank].wants_two_levels;
    route.orders_launches &= cards[rank].orders_launches;
  }
  route.two_level &= 1 < topology.host_count() && topology.host_count() < topology.size();
  return route;
}

}  // namespace

Route agree_on_route(Lane& lane, const Topology& topology, const Device& device,
                     const GpuOptions& options, std::optional<nccl::Api>& api) {
  if (options.transport == GpuTransport::Cpu) {
    return {Route::kCpuReduce, "PERSEUS_GPU_TRANSPORT is cpu"};
  }
  if (topology.size() == 1) return {Route::kAlone, ""};

  const NcclEnvironment environment = options.prepare_nccl();
  api = nccl::find(environment.search);
  const int version = api ? api->version : 0;
  // Ranks that have NCCL take them for different hosts can share a GPU, if only in a test.
  const char* const host_id = std::getenv("NCCL_HOSTID");
  const Card own{device.uuid() + (host_id ? host_id : ""), version,
                 environment.asks_for_launch_order && version >= nccl::kFirstToOrderLaunches &&
                     device.driver.version >= nccl::kFirstDriverToOrderLaunches,
                 options.two_level};
  const std::vector<Card> cards = exchange_cards(lane, own);
  const std::string obstacle = obstacle_to_nccl(cards, topology);
  if (obstacle.empty()) return route_over_nccl(cards, topology);
  if (options.transport == GpuTransport::Nccl) {
    throw GpuError("PERSEUS_GPU_TRANSPORT is nccl, but " + obstacle);
  }
  return {Route::kCpuReduce, obstacle};
}

}  // namespace perseus
