#pragma once

#include "engine/request.h"

namespace perseus {

// With the GIL held: the innermost line on this thread's stack that is not Perseus's, torch's or
// the standard library's. Autograd's thread for a GPU has none.
CallSite find_call_site();

// Python's id of the thread that last called that.
unsigned long last_calling_thread();

}  // namespace perseus
