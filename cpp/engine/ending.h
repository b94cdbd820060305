#pragma once

#include "engine/negotiator.h"

namespace perseus {

// How far this rank's job has come in ending. Calls need the engine's lock.
//
// A shutdown is an event in the log, so all ranks agree on which operations came before it. Those
// are completed, and the leaving rank stays until every rank has said that it is done with them.
// After that, nobody minds a link that closes.
class Ending {
 public:
  // `is_idle` tells whether the rank is through with all that has been decided.
  Ending(const Topology& topology, Negotiator& negotiator, Health& health,
         std::function<bool()> is_idle)
      : topology_(topology),
        negotiator_(negotiator),
        health_(health),
        is_idle_(std::move(is_idle)) {}

  // Why no operation is accepted any more. Null while they are.
  const std::exception_ptr& closed() const { return closed_; }
  // Fails all that wait for a decision. The first cause stays.
  void close(std::exception_ptr cause);

  // Asks all ranks to shut down.
  void leave(bool has_raised);

  // These three follow the log. `unticketed` is a digest of how many operations this rank has
  // submitted with no ticket.
  void note_leaver(const Ticket& decision, uint64_t unticketed);
  void note_unequal_unticketed(bool replays);
  void note_all_drained() { all_drained_ = true; }

  // Whenever the rank may have become idle.
  void report_if_drained();

  // Whether this rank may close its links.
  bool is_over() const;
  // See Engine.
  std::optional<Failure> fault() const;

 private:
  const Topology& topology_;
  Negotiator& negotiator_;
  Health& health_;
  const std::function<bool()> is_idle_;
  std::exception_ptr closed_;
  std::optional<Failure> leaving_;  // if the job ends by a shutdown
  bool drained_ = false;
  bool all_drained_ = false;
};

}  // namespace perseus
