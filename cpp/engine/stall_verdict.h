#pragma once

#include <set>

#include "engine/operation.h"
#include "engine/snapshot.h"
#include "support/failure.h"

// At a stall every rank waits and nothing is ready. The ranks then swap snapshots, and each
// works out the same verdict from them. A rank may also call for that while others are busy: when
// it has waited too long, waits in a process set, withdraws an operation, or needs an answer from a
// rank that has joined.
namespace perseus {

// A ticket that this rank is to post, unless it has one with that key already, so that the
// operation is decided on all ranks alike. With no flag, this rank fills in from the outline.
struct Answer {
  Snapshot::Entry entry;
  uint32_t flags;
  std::string refusal;
};

struct Verdict {
  std::optional<Failure> fatal;  // why the job cannot go on
  std::vector<Answer> answers;
  bool prolongs_join = false;  // a successor comes next, which may need an answer too

  int give_way = 0;  // the waits of this level end, in these sets
  std::set<uint32_t> sets_giving_way;

  bool is_stuck = false;  // the whole job is, and no wait gives way
  std::string report;     // who waits for what, if the ranks are stuck and go on waiting
  double seconds_stuck = 0;

  Failure delay;  // the longest wait for ranks that are busy
  double seconds_delayed = 0;

  bool gives_up = false;  // the answers end waits that were stuck for too long
  std::string details;    // more lines for any of these
  std::set<int> late;     // ranks that have not come to what any of these is about
};

Verdict judge(const std::vector<Snapshot>& snapshots, const Topology& topology, Duration timeout);

}  // namespace perseus
