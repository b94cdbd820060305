#include "engine/stall_verdict.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "engine/mismatch.h"

namespace perseus {
namespace {

using Entry = Snapshot::Entry;

constexpr size_t kMostOperationsShown = 32;

std::string at(const Entry& entry) {
  return entry.call_site.empty() ? "" : ", called at " + entry.call_site;
}

class Judge {
 public:
  Judge(const std::vector<Snapshot>& snapshots, const Topology& topology)
      : snapshots_(snapshots),
        own_(snapshots[topology.rank()]),
        topology_(topology),
        sets_of_(topology.size()) {
    for (const Snapshot& snapshot : snapshots) {
      for (const auto& [set, ranks, whole] : snapshot.rosters) {
        if (whole != 0) whole_of_[set] = whole;
        for (int rank : ranks) sets_of_.at(rank).insert(set);
      }
    }
    for (int rank = 0; rank < topology.size(); ++rank) {
      sets_of_[rank].insert(snapshots[rank].sets.begin(), snapshots[rank].sets.end());
      for (uint32_t set : sets_of_[rank]) members_[set].push_back(rank);
      for (const Entry& entry : snapshots[rank].pending) {
        Case& each = cases_.try_emplace(entry.key, Case{entry}).first->second;
        each.holders.push_back(rank);
        each.is_awaited |= entry.is_awaited;
        each.is_insisted_on |= entry.is_awaited && entry.give_way == 0;
        each.is_answered |= entry.is_answer;
        each.is_withdrawing |= entry.is_withdrawing;
        each.has_successor |= entry.has_successor;
        each.is_overdue |= entry.is_overdue;
        if (entry.is_awaited || entry.is_gradient) needed_sets_.insert(entry.set);
      }
    }
  }

  Verdict decide(double timeout_seconds) {
    if (find_hopeless_wait()) return verdict_;
    const bool is_filled_in = answer_for_the_joined();
    const bool is_withdrawn = answer_withdrawals();
    find_stuck_sets();
    if (give_way()) return verdict_;
    verdict_.is_stuck = is_stuck(0);
    if (!is_filled_in && !is_withdrawn && !is_stuck(0)) note_longest_delay();
    if (!stuck_sets_.empty() && !answer_confused_names()) report_or_give_up(timeout_seconds);
    return verdict_;
  }

 private:
  struct Case {
    const Entry& entry;
    std::vector<int> holders = {};
    bool is_awaited = false;
    bool is_insisted_on = false;  // some wait for it cannot give way
    bool is_answered = false;
    bool is_withdrawing = false;
    bool has_successor = false;
    bool is_overdue = false;
  };

  std::vector<int> missing_from(const Case& each) {
    const std::vector<int>& members = members_[each.entry.set];
    std::vector<int> missing;
    std::set_difference(members.begin(), members.end(), each.holders.begin(), each.holders.end(),
                        std::back_inserter(missing));
    return missing;
  }

  // Returns whether there is any that `selects`, in whichever process set.
  template <typename Selects>
  bool answer_all(Selects selects, Ticket::Flag flag, const std::string& refusal) {
    bool found = false;
    for (const auto& [key, each] : cases_) {
      if (key == Ticket::kJoin || !selects(each)) continue;
      found = true;
      if (own_.is_in(each.entry.set)) verdict_.answers.push_back({each.entry, flag, refusal});
    }
    return found;
  }

  bool has_released(int rank, uint32_t set) const {
    const std::vector<uint32_t>& released = snapshots_[rank].released;
    const uint32_t whole = whole_of_.count(set) ? whole_of_.at(set) : set;
    return std::find(released.begin(), released.end(), whole) != released.end();
  }

  // A named operation that nobody waits for may be a standing offer, which need not be taken up.
  bool find_hopeless_wait() {
    for (const auto& [key, each] : cases_) {
      if (key == Ticket::kJoin || each.is_withdrawing) continue;
      const std::vector<int> missing = missing_from(each);
      const Entry& entry = each.entry;
      const bool is_awaited = each.is_awaited;
      const auto gone = std::find_if(missing.begin(), missing.end(), [&](int rank) {
        return snapshots_[rank].has_said_farewell ? is_awaited || entry.name.empty()
                                                  : is_awaited && has_released(rank, entry.set);
      });
      if (gone != missing.end() && is_awaited && !each.is_insisted_on) {
        abandoned_sets_.insert(entry.set);
      } else if (gone != missing.end()) {
        verdict_.fatal =
            Failure::of(Failure::kLeft, topology_, *gone,
                        "has destroyed its process group or exited, and never submitted " +
                            in_words(each.entry));
      } else if (each.is_overdue && !missing.empty()) {
        verdict_.fatal = Failure::of(Failure::kStalled, topology_, missing[0],
                                     "has not submitted " + in_words(each.entry) +
                                         ", within the timeout of the process group");
        verdict_.details = details();
        verdict_.late = {missing.begin(), missing.end()};
      }
      if (verdict_.fatal) return true;
    }
    return false;
  }

  // A process set is filled in for only if a rank would otherwise wait for ever: as in Horovod, its
  // operations may be submitted on either side of a join. Once one rank has answered, all must.
  bool answer_for_the_joined() {
    bool found = false;
    for (const auto& [key, each] : cases_) {
      const uint32_t set = each.entry.set;
      const bool is_needed = set == 0 || needed_sets_.count(set) || each.is_answered;
      if (key == Ticket::kJoin || !is_needed) continue;
      const auto fills_in = [&](int rank) {
        return snapshots_[rank].has_joined && !snapshots_[rank].has_said_farewell;
      };
      const auto will_post = [&](int rank) {
        return fills_in(rank) && snapshots_[rank].is_in(set);
      };
      const std::vector<int> missing = missing_from(each);
      verdict_.prolongs_join |=
          each.has_successor && std::all_of(missing.begin(), missing.end(), will_post);
      for (int rank : missing) {
        if (!fills_in(rank)) continue;
        found = true;
        moving_.insert(each.holders.begin(), each.holders.end());
        if (rank != topology_.rank()) continue;
        verdict_.answers.push_back(
            each.entry.outline.empty()
                ? Answer{each.entry, Ticket::kMismatch,
                         "has called join(), and this operation cannot go on without it"}
                : Answer{each.entry, 0, ""});
      }
    }
    return found;
  }

  // A rank that has not added the set yet cannot answer, so the withdrawal waits for a later
  // verdict.
  bool answer_withdrawals() {
    const auto is_due = [&](const Case& each) {
      const std::vector<int>& members = members_[each.entry.set];
      const auto can_answer = [&](int rank) { return snapshots_[rank].is_in(each.entry.set); };
      return each.is_withdrawing && std::all_of(members.begin(), members.end(), can_answer);
    };
    for (const auto& [key, each] : cases_) {
      if (is_due(each)) moving_.insert(each.holders.begin(), each.holders.end());
    }
    return answer_all(is_due, Ticket::kWithdrawn, "withdrawn");
  }

  bool is_stuck(uint32_t set) const { return stuck_sets_.count(set) > 0; }

  // A set is stuck if each of its ranks waits, only in sets that are stuck, and nothing that it has
  // asked for is about to be decided.
  void find_stuck_sets() {
    for (const auto& [key, each] : cases_) {
      const bool is_complete = missing_from(each).empty();
      for (int rank : each.holders) {
        if (is_complete || (key == Ticket::kJoin && !snapshots_[rank].has_joined))
          moving_.insert(rank);
      }
    }
    for (int rank = 0; rank < topology_.size(); ++rank) {
      if (!snapshots_[rank].awaited()) moving_.insert(rank);
    }
    for (const auto& [set, members] : members_) stuck_sets_.insert(set);
    for (std::vector<int> queue(moving_.begin(), moving_.end()); !queue.empty();) {
      const int moving = queue.back();
      queue.pop_back();
      for (uint32_t set : sets_of_[moving]) {
        if (!stuck_sets_.erase(set)) continue;
        for (int rank : members_[set]) {
          const std::vector<Entry>& pending = snapshots_[rank].pending;
          const auto is_in_set = [&](const Entry& e) { return e.is_awaited && e.set == set; };
          if (std::any_of(pending.begin(), pending.end(), is_in_set) && moving_.insert(rank).second)
            queue.push_back(rank);
        }
      }
    }
  }

  // Only the highest level, since that may be enough for the other waits to get their results.
  bool give_way() {
    std::set<uint32_t> sets = stuck_sets_;
    sets.insert(abandoned_sets_.begin(), abandoned_sets_.end());
    for (const Snapshot& snapshot : snapshots_) {
      for (const Entry& entry : snapshot.pending) {
        if (sets.count(entry.set)) verdict_.give_way = std::max(verdict_.give_way, entry.give_way);
      }
    }
    if (verdict_.give_way > 0) verdict_.sets_giving_way = sets;
    return verdict_.give_way > 0;
  }

  // A name that is pending on every rank and still not ready stands for different operations.
  bool answer_confused_names() {
    bool found = false;
    for (const auto& [key, awaited] : cases_) {
      const Entry& subject = awaited.entry;
      if (!awaited.is_awaited || subject.name.empty() || !is_stuck(subject.set)) continue;
      const auto is_namesake = [&](const Entry& entry) {
        return entry.name == subject.name && entry.set == subject.set;
      };
      const auto namesake_on = [&](int rank) {
        const std::vector<Entry>& pending = snapshots_[rank].pending;
        const auto entry = std::find_if(pending.begin(), pending.end(), is_namesake);
        return entry == pending.end() ? nullptr : &*entry;
      };
      const std::vector<int>& members = members_[subject.set];
      if (!std::all_of(members.begin(), members.end(), namesake_on)) continue;
      const Entry* const own = namesake_on(topology_.rank());
      found |=
          answer_all([&](const Case& each) { return is_namesake(each.entry); }, Ticket::kMismatch,
                     "a different operation, " + (own ? own->description + at(*own) : ""));
    }
    return found;
  }

  std::string in_words(const Entry& entry) {
    if (entry.key == Ticket::kJoin) return "the other ranks to join";
    const std::string among = entry.set ? " among " + topology_.list(members_[entry.set]) : "";
    return entry.label + among + ", " + entry.description;
  }

  void report_or_give_up(double timeout_seconds) {
    std::vector<std::string> waits;
    verdict_.seconds_stuck = std::numeric_limits<double>::max();
    for (int rank = 0; rank < topology_.size(); ++rank) {
      const Snapshot& snapshot = snapshots_[rank];
      waits.push_back(snapshot.awaited() ? "waiting for " + in_words(*snapshot.awaited()) : "busy");
      if (moving_.count(rank)) continue;
      verdict_.seconds_stuck = std::min(verdict_.seconds_stuck, snapshot.seconds_waited);
    }
    verdict_.details = details();
    for (const auto& [key, each] : cases_) {
      if (!each.is_awaited || !is_stuck(each.entry.set)) continue;
      for (int rank : missing_from(each)) verdict_.late.insert(rank);
    }
    verdict_.gives_up = verdict_.seconds_stuck >= timeout_seconds;
    if (!verdict_.gives_up) {
      verdict_.report = tabulate_by_rank(topology_, waits);
      return;
    }
    // All unnamed operations end, so that the ranks go on counting from the same number.
    const auto ends = [&](const Case& each) {
      return is_stuck(each.entry.set) && (each.is_awaited || each.entry.name.empty());
    };
    answer_all(ends, Ticket::kMismatch, "never submitted it, and is " + waits[topology_.rank()]);
    for (const auto& [key, each] : cases_) {
      for (int rank : ends(each) ? missing_from(each) : std::vector<int>()) {
        if (snapshots_[rank].is_in(each.entry.set)) continue;
        // It has not added the set, and so cannot answer.
        verdict_.fatal = Failure::blaming(
            Failure::kStalled, topology_, Failure::kNobody,
            "ranks wait for different operations" + tabulate_by_rank(topology_, waits));
      }
    }
  }

  void note_longest_delay() {
    for (const Snapshot& snapshot : snapshots_) {
      const Entry* const entry = snapshot.awaited();
      if (!entry || entry->key == Ticket::kJoin ||
          snapshot.seconds_waited <= verdict_.seconds_delayed)
        continue;
      const Case& each = cases_.at(entry->key);
      const std::vector<int> missing = missing_from(each);
      if (missing.empty()) continue;
      verdict_.seconds_delayed = snapshot.seconds_waited;
      const std::string text =
          in_words(*entry) + ", has waited " +
          std::to_string(static_cast<long>(snapshot.seconds_waited)) + " s for " +
          (missing.size() == 1 ? topology_.who(missing[0]) : topology_.list(missing));
      const int culprit = missing.size() == 1 ? missing[0] : Failure::kNobody;
      verdict_.delay = Failure::blaming(Failure::kStalled, topology_, culprit, text);
      verdict_.late = {missing.begin(), missing.end()};
    }
    const auto is_awaited = [](const auto& each) {
      return each.second.is_awaited && each.first != Ticket::kJoin;
    };
    const bool differ = std::count_if(cases_.begin(), cases_.end(), is_awaited) > 1;
    verdict_.details = differ ? details() : call_sites();
  }

  std::string call_sites() const {
    std::vector<std::string> sites;
    for (const Snapshot& snapshot : snapshots_) {
      const Entry* const entry = snapshot.awaited();
      const bool is_known = entry && !entry->call_site.empty();
      sites.push_back(is_known ? entry->call_site + ", for " + entry->label : "");
    }
    return titled("Called at", tabulate_by_rank(topology_, sites));
  }

  // Who has submitted what, beginning with what is waited for, and how each rank came there.
  std::string details() {
    std::multimap<std::pair<bool, std::string>, const Case*> lacking;
    for (const auto& [key, each] : cases_) {
      if (!missing_from(each).empty())
        lacking.emplace(std::pair(!each.is_awaited, each.entry.label), &each);
    }
    std::string text = "\nOperations that not all ranks have submitted:";
    size_t lines = 0;
    for (const auto& [order, each] : lacking) {
      if (++lines > kMostOperationsShown) break;
      text += "\n  " + each->entry.label + ": submitted by " + topology_.list(each->holders) +
              "; not by " + topology_.list(missing_from(*each));
    }
    if (lines > kMostOperationsShown)
      text += "\n  and " + std::to_string(lacking.size() - kMostOperationsShown) + " more";
    std::vector<std::string> histories;
    for (const Snapshot& snapshot : snapshots_) histories.push_back(snapshot.history);
    return text +
           "\nEach rank's last operations, oldest first:" + tabulate_by_rank(topology_, histories) +
           call_sites();
  }

  const std::vector<Snapshot>& snapshots_;
  const Snapshot& own_;
  const Topology& topology_;
  std::vector<std::set<uint32_t>> sets_of_;  // by rank
  std::map<uint32_t, std::vector<int>> members_;
  std::map<uint64_t, Case> cases_;
  std::set<uint32_t> needed_sets_;
  std::set<int> moving_;  // ranks that will go on without help
  std::set<uint32_t> stuck_sets_;
  std::set<uint32_t>
      abandoned_sets_;  // a wait in them that can give way needs a rank that has left
  std::map<uint32_t, uint32_t> whole_of_;  // for the sets that are parts
  Verdict verdict_;
};

}  // namespace

Verdict judge(const std::vector<Snapshot>& snapshots, const Topology& topology, Duration timeout) {
  return Judge(snapshots, topology).decide(to_seconds(timeout));
}

}  // namespace perseus
