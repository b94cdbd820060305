#include "engine/standstill.h"

#include <algorithm>
#include <map>
#include <set>

#include "engine/mismatch.h"
#include "support/serial.h"

namespace perseus {
namespace {

using Entry = Snapshot::Entry;

const Entry* awaited_by(const Snapshot& snapshot) {
  const auto found = std::find_if(snapshot.pending.begin(), snapshot.pending.end(),
                                  [](const Entry& entry) { return entry.is_awaited; });
  return found == snapshot.pending.end() ? nullptr : &*found;
}

const Entry* named(const Snapshot& snapshot, const std::string& name) {
  const auto found = std::find_if(snapshot.pending.begin(), snapshot.pending.end(),
                                  [&](const Entry& entry) { return entry.name == name; });
  return found == snapshot.pending.end() ? nullptr : &*found;
}

// One answer for each pending key that `selects`, on any rank.
template <typename Selects>
void answer_all(const std::vector<Snapshot>& snapshots, Selects selects, Ticket::Flag flag,
                const std::string& refusal, Verdict& verdict) {
  std::set<uint64_t> answered;
  for (const Snapshot& snapshot : snapshots) {
    for (const Entry& entry : snapshot.pending) {
      if (selects(entry) && answered.insert(entry.key).second) {
        verdict.answers.push_back({{entry.key, 0, flag}, entry.unnamed_index, entry.name, refusal});
      }
    }
  }
}

// A name that is pending on every rank and still not ready stands for different operations.
void answer_confused_names(const std::vector<Snapshot>& snapshots, int rank, Verdict& verdict) {
  std::set<std::string> names;
  for (const Snapshot& snapshot : snapshots) names.insert(awaited_by(snapshot)->name);
  names.erase("");
  for (const std::string& name : names) {
    const auto has_name = [&](const Snapshot& snapshot) { return named(snapshot, name); };
    if (!std::all_of(snapshots.begin(), snapshots.end(), has_name)) continue;
    answer_all(
        snapshots, [&](const Entry& entry) { return entry.name == name; }, Ticket::kMismatch,
        "a different operation, " + named(snapshots[rank], name)->description, verdict);
  }
}

// All ranks must have an undecided operation, and none may be about to be decided.
bool is_stuck(const std::vector<Snapshot>& snapshots) {
  std::map<uint64_t, size_t> holders;
  for (const Snapshot& snapshot : snapshots) {
    if (!awaited_by(snapshot)) return false;
    for (const Entry& entry : snapshot.pending) {
      if (++holders[entry.key] == snapshots.size()) return false;
    }
  }
  return true;
}

}  // namespace

Verdict judge(const std::vector<Snapshot>& snapshots, int rank, double timeout_seconds) {
  Verdict verdict;
  const bool stuck = is_stuck(snapshots);
  const bool gives_way = std::any_of(snapshots.begin(), snapshots.end(), [&](const Snapshot& each) {
    return each.out_of_patience || (stuck && each.can_give_way);
  });
  if (gives_way) {
    answer_all(
        snapshots, [](const Entry& entry) { return entry.is_gradient; }, Ticket::kWithdrawn,
        "withdrawn", verdict);
  }
  if (!stuck || !verdict.answers.empty()) return verdict;
  answer_confused_names(snapshots, rank, verdict);
  if (!verdict.answers.empty()) return verdict;

  std::vector<std::string> waits;
  verdict.seconds_stuck = snapshots[0].seconds_waited;
  for (const Snapshot& snapshot : snapshots) {
    const Entry& entry = *awaited_by(snapshot);
    waits.push_back("waiting for " + entry.label + ", " + entry.description);
    verdict.seconds_stuck = std::min(verdict.seconds_stuck, snapshot.seconds_waited);
  }
  if (verdict.seconds_stuck < timeout_seconds) {
    verdict.report = tabulate_by_rank(waits);
  } else {
    // All unnamed operations end, so that the ranks go on counting from the same number.
    answer_all(
        snapshots, [](const Entry& entry) { return entry.is_awaited || entry.name.empty(); },
        Ticket::kMismatch, "never submitted it, and is " + waits[rank], verdict);
  }
  return verdict;
}

std::string Snapshot::serialize() const {
  Writer writer;
  writer.number(can_give_way);
  writer.number(out_of_patience);
  writer.number(seconds_waited);
  for (const Entry& entry : pending) {
    writer.number(entry.key);
    writer.number(entry.unnamed_index);
    writer.text(entry.name);
    writer.text(entry.label);
    writer.text(entry.description);
    writer.number(entry.is_gradient);
    writer.number(entry.is_awaited);
  }
  return writer.bytes();
}

Snapshot Snapshot::parse(const std::string& bytes) {
  Reader in(bytes);
  Snapshot snapshot{{}, in.number<bool>(), in.number<bool>(), in.number<double>()};
  while (!in.at_end()) {
    snapshot.pending.push_back({in.number<uint64_t>(), in.number<uint64_t>(), in.text(), in.text(),
                                in.text(), in.number<bool>(), in.number<bool>()});
  }
  return snapshot;
}

}  // namespace perseus
