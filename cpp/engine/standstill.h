#pragma once

#include <string>
#include <vector>

#include "engine/operation.h"

namespace perseus {

// A standstill is when every rank waits and nothing is ready. The ranks then swap snapshots, and
// each works out the same verdict from them.
struct Snapshot {
  struct Entry {
    uint64_t key;
    uint64_t unnamed_index;
    std::string name;
    std::string label;
    std::string description;
    bool is_gradient;
    bool is_awaited;
  };

  std::vector<Entry> pending;
  bool can_give_way = false;     // a backward pass waits here, and may return without its result
  bool out_of_patience = false;  // and has waited so long that it asks to, whatever the others do
  double seconds_waited = 0;

  std::string serialize() const;
  static Snapshot parse(const std::string& bytes);
};

// A ticket that this rank is to post, unless it has one with that key already, so that the
// operation is decided and ends, withdrawn or with an error, on all ranks alike.
struct Answer {
  Ticket ticket;
  uint64_t unnamed_index;
  std::string name;
  std::string refusal;
};

struct Verdict {
  std::vector<Answer> answers;
  std::string report;  // who waits for what, if the ranks are stuck and go on waiting
  double seconds_stuck = 0;
};

Verdict judge(const std::vector<Snapshot>& snapshots, int rank, double timeout_seconds);

}  // namespace perseus
