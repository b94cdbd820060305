#pragma once

#include "monitor/stack.h"

namespace perseus {

// With the GIL held. The source also works while another thread keeps the GIL for ever.
StackSource python_stacks();

}  // namespace perseus
