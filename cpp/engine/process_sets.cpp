#include "engine/process_sets.h"

namespace perseus {

ProcessSets::ProcessSets(const Topology& topology, const Options& options, const Wiring& wiring,
                         const Health& health)
    : topology_(topology),
      layout_(topology, options),
      spin_(ThreadPolicy(topology, options).spin),
      two_level_(options.two_level),
      health_(health) {
  sets_.emplace(0, std::make_unique<ProcessSet>(0, topology));
  for (int lane = 0; lane < options.lanes; ++lane) {
    std::byte* const memory = wiring.memory->data() + layout_.offset_of_lane(lane);
    job_lanes_.emplace_back(topology, slots_at(memory, topology),
                            topology.host_count() > 1 ? wiring.transports.at(lane) : nullptr,
                            two_level_);
  }
}

SharedSlots ProcessSets::slots_at(std::byte* memory, const Topology& ranks) const {
  return {memory, ranks.local_rank(), ranks.local_size(), layout_.slot_bytes, spin_, health_};
}

std::unique_ptr<ProcessSet> ProcessSets::make(uint32_t id, const std::vector<int>& ranks,
                                              const SetWiring& wiring) const {
  auto set = std::make_unique<ProcessSet>(id, topology_.subset(ranks));
  const Topology& topology = set->topology;
  set->memory = wiring.memory;
  set->lane.emplace(topology, slots_at(set->memory->data(), topology),
                    topology.host_count() > 1 ? wiring.transport : nullptr, two_level_);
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

std::vector<Lane*> ProcessSets::lanes() {
  std::vector<Lane*> all;
  for (Lane& lane : job_lanes_) all.push_back(&lane);
  for (const auto& [id, set] : sets_) {
    if (set->lane) all.push_back(&*set->lane);
  }
  return all;
}

}  // namespace perseus
