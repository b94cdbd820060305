#pragma once

#include "engine/negotiator.h"

namespace perseus {

// Which ranks are in join(), by the log, and this rank's own join.
//
// Each join is followed by a swap of snapshots. The last one ends with it, or else with the swap
// that answers the last successor. Calls need the engine's lock, unless they say otherwise.
class JoinState {
 public:
  using MarkStreams = std::function<std::vector<Mark>(const std::vector<GpuPlace>&)>;

  JoinState(const Topology& topology, Negotiator& negotiator, MarkStreams mark)
      : topology_(topology), negotiator_(negotiator), mark_(std::move(mark)) {}

  // What this rank posts to join. Throws std::invalid_argument if it is in join() already.
  Ticket ticket() const;
  void note_joined(int rank);

  bool has_any_joined() const { return joined_count_ > 0; }
  bool have_all_joined() const { return joined_count_ == topology_.size(); }
  bool has_joined() const { return has_joined_; }
  // Null unless this rank has joined.
  OperationPtr own() const;

  // A part of this rank's join, for a task that uses its source of fillers. That is the caller's,
  // so even a join that has failed must not return meanwhile.
  OperationPtr keep_open() const;
  // With no lock held, as memory to fill in with comes from the caller's world.
  void fill_in(Operation& answer, const std::string& outline, const Operation& join) const;

  // When all ranks have joined, and none needs an answer any more.
  void end();

 private:
  const Topology& topology_;
  Negotiator& negotiator_;
  const MarkStreams mark_;
  int joined_count_ = 0;
  int last_to_join_ = -1;
  bool has_joined_ = false;
};

}  // namespace perseus
