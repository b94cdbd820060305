// NCCL's rules about which threads may launch.
#pragma once

#include <set>
#include <vector>

#include "tests/stand_in/nccl/collective.h"

namespace stand_in {

// Marks the time for which a thread launches a group. Throws a Failure if the thread may not.
class Launching {
 public:
  explicit Launching(const std::vector<Collective>& group);
  Launching(const Launching&) = delete;
  ~Launching();

 private:
  std::set<CommunicatorPtr> communicators_;
};

}  // namespace stand_in
