#pragma once

#include <string>
#include <vector>

#include "engine/operation.h"

namespace perseus {

// Collects what each rank asked for under this operation's name, and says how they differ.
std::string explain_mismatch(Lane& lane, const Operation& operation);

// One indented line for each distinct text, with the ranks that have it. An empty text has none.
std::string tabulate_by_rank(const Topology& topology, const std::vector<std::string>& texts);
// Such a table under a title on a new line, or nothing if it is empty.
std::string titled(const std::string& title, const std::string& table);

}  // namespace perseus
