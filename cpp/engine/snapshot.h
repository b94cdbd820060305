#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace perseus {

// What a rank is waiting for at one place in the log.
struct Snapshot {
  struct Entry {
    uint64_t key;
    uint64_t signature;
    uint32_t set;
    uint64_t unnamed_index;
    std::string name;
    std::string label;
    std::string description;
    std::string call_site;
    std::string outline;  // while a rank has joined; see filling_in.h
    bool is_gradient;
    bool is_answer;
    bool is_withdrawing;
    bool has_successor;
    bool is_awaited = false;
    bool is_overdue = false;  // it has been waited for longer than its caller allows
    int give_way = 0;         // the highest level among its waits; see WaitOptions
  };

  struct Roster {
    uint32_t set;
    std::vector<int> ranks;
    uint32_t whole = 0;  // see SetWiring
  };

  bool has_joined = false;
  double seconds_waited = 0;
  std::vector<uint32_t> sets = {};  // that the rank is in
  std::vector<Entry> pending = {};
  std::string history = {};
  std::vector<Roster> rosters = {};  // of the sets in `pending`, which not all may have added yet
  bool has_said_farewell = false;
  std::vector<uint32_t> released = {};  // sets to which the rank submits nothing more

  // On rank 0, whether it would report that now. All ranks have to know, to send their stacks.
  bool would_report_stall = false;
  bool would_report_delay = false;

  bool is_in(uint32_t set) const;
  // Null if the rank is busy.
  const Entry* awaited() const;

  std::string serialize() const;
  static Snapshot parse(const std::string& bytes);
};

}  // namespace perseus
