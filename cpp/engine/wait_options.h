#pragma once

#include "engine/operation.h"

namespace perseus {

struct WaitOptions {
  // Above 0, the wait ends if its process set is stuck and no stuck wait has a higher level.
  int give_way = 0;
  // The wait ends after this long, unless the operation has been agreed on. No other rank is told.
  Duration at_most = Duration::max();
  // Called now and then with no lock held. It may throw; the operation then stays in flight.
  std::function<void()> interrupt = {};
  std::function<bool()> wants_out = {};  // see Escape
  bool is_passive = false;               // on a helper's thread, so the rank may be busy meanwhile
  Duration limit = Duration::max();      // the job fails if some rank has not submitted it by then
  Operation::Stage until = Operation::Stage::Finished;
};

}  // namespace perseus
