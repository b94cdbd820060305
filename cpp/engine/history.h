#pragma once

#include <array>

#include "engine/operation.h"

namespace perseus {

// A rank's last few submissions, for a stall report. Noting one reuses the memory of the oldest.
class History {
 public:
  void note(const Request& request, uint64_t unnamed_index);

  // Oldest first.
  std::string text() const;

 private:
  struct Item {
    Kind kind;
    std::string name;
    uint64_t unnamed_index;
    std::string type_name;
    std::vector<int64_t> shape;
  };

  std::array<Item, 5> items_ = {};
  size_t count_ = 0;
};

}  // namespace perseus
