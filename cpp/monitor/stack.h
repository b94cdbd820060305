#pragma once

#include <functional>
#include <string>
#include <vector>

namespace perseus {

// Where one of the program's threads is.
struct Stack {
  std::vector<std::string> frames;  // outermost first
  bool is_main;
  bool made_last_call;  // to a collective
};

// The main thread's comes first. Any thread may call, and it takes at most about a second.
using StackSource = std::function<std::vector<Stack>()>;

}  // namespace perseus
