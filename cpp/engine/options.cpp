#include "engine/options.h"

#include <algorithm>

#include "collectives/pipeline.h"
#include "negotiation/board.h"
#include "transport/shared_slots.h"

namespace perseus {
namespace {

using std::chrono::microseconds;

// On one host a chunk stays in the L2 cache. Between hosts it also bounds what goes into one
// exchange, which has to be large; the lanes share a budget.
constexpr size_t kCachedSlot = 256 << 10;
constexpr size_t kCrowdedSlot = 512 << 10;
static_assert(kCachedSlot <= kCrowdedSlot);
constexpr size_t kNetworkSlotsBudget = 8 << 20;
constexpr size_t kLargestNetworkSlot = 2 << 20;
// With many hosts a piece grows, so that its slices stay worth a message each.
constexpr size_t kSliceForEach = 64 << 10;
constexpr size_t kLargestPiece = 8 << 20;

// Ranks of a healthy job often reach a collective this far apart, and sleeping costs a wake-up.
constexpr microseconds kSpin{500};
constexpr microseconds kLinger{200};

bool is_crowded(const Topology& topology, const Options& options) {
  return topology.local_size() > options.cores;
}

}  // namespace

MemoryLayout::MemoryLayout(const Topology& topology, const Options& options) {
  const int ranks = topology.local_size();
  const bool single_host = topology.host_count() == 1;
  const bool crowded = is_crowded(topology, options);
  const size_t usual_slot =
      std::min(kLargestNetworkSlot, kNetworkSlotsBudget / options.lanes / kAlignment * kAlignment);
  const int members = options.two_level ? topology.host_count() : topology.size();
  const size_t piece = std::max(usual_slot / 2, std::min(members * kSliceForEach, kLargestPiece));
  const size_t network_slot = std::max(usual_slot, piece);

  slot_bytes = !single_host ? network_slot : crowded ? kCrowdedSlot : kCachedSlot;
  // A set's lane is mapped and discarded by itself. No size that hosts share depends on the pages.
  board_bytes = round_up(Board::bytes_needed(ranks), page_bytes());
  // The cores have no say in where things are, in case the ranks count them differently.
  lane_bytes = round_up(SharedSlots::bytes_needed(ranks, single_host ? kCrowdedSlot : network_slot),
                        page_bytes());
  shared_bytes = board_bytes + options.lanes * lane_bytes;
  transport_bytes =
      Pipeline::capacity_for(options.piece_bytes ? options.piece_bytes : piece, topology.size());
}

ThreadPolicy::ThreadPolicy(const Topology& topology, const Options& options) {
  const bool single_host = topology.host_count() == 1;
  const int cores_each = options.cores / topology.local_size();
  is_on_one_host = single_host;
  callers_may_transfer = options.callers_may_transfer;
  // Copying through shared memory needs a core for each task; waiting for the network does not.
  concurrency = single_host ? std::clamp(cores_each, 1, options.lanes) : options.lanes;
  spin_of_callers = is_crowded(topology, options) ? Duration::zero() : kSpin;
  spin = single_host ? spin_of_callers : Duration::zero();
  linger = kLinger;
}

}  // namespace perseus
