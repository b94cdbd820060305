#include "engine/snapshot.h"

#include <algorithm>

#include "support/serial.h"

namespace perseus {

bool Snapshot::is_in(uint32_t set) const {
  return std::find(sets.begin(), sets.end(), set) != sets.end();
}

const Snapshot::Entry* Snapshot::awaited() const {
  const auto found = std::find_if(pending.begin(), pending.end(),
                                  [](const Entry& entry) { return entry.is_awaited; });
  return found == pending.end() ? nullptr : &*found;
}

std::string Snapshot::serialize() const {
  Writer writer;
  writer.number(has_joined);
  writer.number(seconds_waited);
  writer.text(history);
  writer.number(sets.size());
  for (uint32_t set : sets) writer.number(set);
  for (bool flag : {has_said_farewell, would_report_stall, would_report_delay}) writer.number(flag);
  writer.number(released.size());
  for (uint32_t set : released) writer.number(set);
  writer.number(rosters.size());
  for (const Roster& roster : rosters) {
    writer.number(roster.set);
    writer.number(roster.whole);
    writer.number(roster.ranks.size());
    for (int rank : roster.ranks) writer.number(rank);
  }
  for (const Entry& e : pending) {
    writer.number(e.key);
    writer.number(e.signature);
    writer.number(e.set);
    writer.number(e.unnamed_index);
    for (const std::string* text : {&e.name, &e.label, &e.description, &e.call_site, &e.outline})
      writer.text(*text);
    for (bool flag : {e.is_gradient, e.is_answer, e.is_withdrawing, e.has_successor, e.is_awaited,
                      e.is_overdue})
      writer.number(flag);
    writer.number(e.give_way);
  }
  return writer.bytes();
}

Snapshot Snapshot::parse(const std::string& bytes) {
  Reader in(bytes);
  Snapshot snapshot{in.number<bool>(), in.number<double>()};
  snapshot.history = in.text();
  for (auto left = in.number<size_t>(); left > 0; --left)
    snapshot.sets.push_back(in.number<uint32_t>());
  snapshot.has_said_farewell = in.number<bool>();
  snapshot.would_report_stall = in.number<bool>();
  snapshot.would_report_delay = in.number<bool>();
  for (auto left = in.number<size_t>(); left > 0; --left)
    snapshot.released.push_back(in.number<uint32_t>());
  for (auto left = in.number<size_t>(); left > 0; --left) {
    Roster& roster = snapshot.rosters.emplace_back(Roster{in.number<uint32_t>(), {}});
    roster.whole = in.number<uint32_t>();
    for (auto ranks = in.number<size_t>(); ranks > 0; --ranks)
      roster.ranks.push_back(in.number<int>());
  }
  while (!in.at_end()) {
    snapshot.pending.push_back({in.number<uint64_t>(), in.number<uint64_t>(), in.number<uint32_t>(),
                                in.number<uint64_t>(), in.text(), in.text(), in.text(), in.text(),
                                in.text(), in.number<bool>(), in.number<bool>(), in.number<bool>(),
                                in.number<bool>(), in.number<bool>(), in.number<bool>(),
                                in.number<int>()});
  }
  return snapshot;
}

}  // namespace perseus
