#include "engine/process_sets.h"

namespace perseus {

ProcessSets::ProcessSets(const Topology& topology, const Options& options, const Wiring& wiring,
                         Watch& watch)
    : topology_(topology),
      layout_(topology, options),
      spin_(ThreadPolicy(topology, options).spin),
      two_level_(options.two_level),
      network_(wiring.network.get()),
      watch_(watch) {
  sets_.emplace(0, std::make_unique<ProcessSet>(0, topology));
  for (int lane = 0; lane < options.lanes; ++lane) {
    std::byte* const memory = wiring.memory->data() + layout_.offset_of_lane(lane);
    job_lanes_.emplace_back(topology, slots_at(memory, topology), connect(topology, lane),
                            two_level_);
  }
}

SharedSlots ProcessSets::slots_at(std::byte* memory, const Topology& ranks) const {
  return {memory, ranks.local_rank(), ranks.local_size(), layout_.slot_bytes,
          spin_,  watch_.health()};
}

std::unique_ptr<Exchanger> ProcessSets::connect(const Topology& ranks, int tag) const {
  if (ranks.host_count() == 1) return nullptr;
  return std::make_unique<Exchanger>(*network_, tag, layout_.transport_bytes, watch_);
}

std::unique_ptr<ProcessSet> ProcessSets::make(uint32_t id, const std::vector<int>& ranks,
                                              const SetWiring& wiring) const {
  auto set = std::make_unique<ProcessSet>(id, topology_.subset(ranks));
  const Topology& topology = set->topology;
  set->memory = wiring.memory;
  set->lane.emplace(topology, slots_at(set->memory->data(), topology),
                    connect(topology, static_cast<int>(job_lanes_.size()) + wiring.tag),
                    two_level_);
  set->replays = wiring.replays;
  set->whole = wiring.whole;
  return set;
}

void ProcessSets::add(std::unique_ptr<ProcessSet> set) {
  require_open(set->whole);
  const uint32_t id = set->id;
  sets_.emplace(id, std::move(set));
}

std::unique_ptr<ProcessSet> ProcessSets::remove(uint32_t id) {
  return std::move(sets_.extract(id).mapped());
}

ProcessSet* ProcessSets::find_open(uint32_t id) {
  const auto found = sets_.find(id);
  return found == sets_.end() || found->second->is_leaving ? nullptr : found->second.get();
}

ProcessSet& ProcessSets::require_open(uint32_t id) {
  if (ProcessSet* const set = find_open(id)) return *set;
  throw std::invalid_argument("the process set has been removed");
}

std::vector<uint32_t> ProcessSets::open_ids() const {
  std::vector<uint32_t> ids;
  for (const auto& [id, set] : sets_) {
    if (!set->is_leaving) ids.push_back(id);
  }
  return ids;
}

std::vector<uint32_t> ProcessSets::with_parts(uint32_t id) const {
  std::vector<uint32_t> ids;
  for (const auto& [each, set] : sets_) {
    if (each == id || set->whole == id) ids.push_back(each);
  }
  return ids;
}

}  // namespace perseus
