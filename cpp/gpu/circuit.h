#pragma once

#include "collectives/backoff.h"
#include "gpu/gpu_lane.h"

namespace perseus {

// The GPU lanes of a process set, on one GPU of each rank. A lane allocates all that it will ever
// need when it is opened: to allocate in between launches could wait for a collective.
struct Circuit {
  Circuit(uint32_t set_id, uint64_t key, LaneSetting given)
      : set(set_id), id(key), setting(std::move(given)) {}
  ~Circuit() { Communicators::abort(communicators()); }

  std::vector<Communicators*> communicators() const {
    std::vector<Communicators*> all;
    for (const auto& lane : lanes) {
      if (lane->communicators()) all.push_back(lane->communicators());
    }
    return all;
  }

  const uint32_t set;
  const uint64_t id;  // the same on all its ranks
  const LaneSetting setting;
  std::vector<std::unique_ptr<GpuLane>> lanes;  // under the launcher's lock

  // These follow from the order of the circuit's work alone, so they are the same on all its ranks.
  Backoff backoff;
  uint64_t turns = 0;
  uint64_t launches = 0;
};

}  // namespace perseus
