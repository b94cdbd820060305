#pragma once

#include <atomic>
#include <exception>

#include "engine/request.h"
#include "negotiation/ticket.h"
#include "support/meter.h"

namespace perseus {

class Operation;
using OperationPtr = std::shared_ptr<Operation>;
using Operations = std::vector<OperationPtr>;

// A request on its way. Apart from its state, it is changed only under the engine's lock.
class Operation {
 public:
  enum class State { Pending, Done, Withdrawn, Failed };
  // How far it has come. Only NCCL's operations are seen at the stages in between.
  enum class Stage {
    Submitted,
    Launched,  // all of it is in the GPU's streams
    Queued,    // and the host need not see its end: what follows `ends()` gets the result
    Finished,
  };

  Operation(Request given, uint64_t index);
  // Answers another rank's ticket, which this rank has no request for.
  Operation(Request given, uint64_t index, const Ticket& answer)
      : request(std::move(given)), unnamed_index(index), ticket(answer), is_answer(true) {}

  // "'loss'" or "unnamed operation 7"
  std::string label() const { return label_of(request.kind, request.name, unnamed_index); }
  static std::string label_of(Kind kind, const std::string& name, uint64_t unnamed_index);
  // It reads only what never changes, and so needs no lock.
  Meter::Wait::Subject subject() const;

  State state() const { return state_.load(); }
  bool is_finished() const { return state() != State::Pending; }
  // Done and Failed take effect once all parts have finished.
  void finish(State state);
  void fail(std::exception_ptr error);
  void throw_if_failed() const;

  bool has_reached(Stage stage) const;
  void note_launched(const std::vector<Mark>& ends, bool is_final);
  // Those of its parts too. None once it has finished.
  std::vector<Mark> ends() const;

  // A group fails with its first member that does. A join ignores how its parts end.
  static void add_part(const OperationPtr& whole, Operation& part);
  // Makes an operation of each member of a group that has been agreed on.
  static Operations split(const OperationPtr& group);

  Request request;
  const uint64_t unnamed_index;  // counted from 1; 0 if the request has a name
  Ticket ticket;
  const bool is_answer = false;

  // On a GPU.
  const std::vector<GpuPlace> places = places_of(request);
  std::vector<Mark> ready;         // where those streams were when the caller asked
  bool is_in_order = false;        // it was launched in program order, with no ticket
  bool is_used_early = false;      // a stream has been ordered after it before it had finished
  std::vector<size_t> overflowed;  // pieces that are left to resend, if it is in order

  std::atomic<bool> is_attended{false};             // submitted by a caller who is about to wait
  bool is_undecided = false;                        // submitted, and not yet read in the log
  bool is_withdrawing = false;                      // its caller has asked for that
  Clock::time_point submitted_at;                   // if there is a timeline
  int last_to_join = -1;                            // the result of a join
  std::shared_ptr<const std::string> stall_report;  // if the ranks gave up waiting for it

  // The memory of an answer by a rank that has joined.
  std::vector<Filler> fillers;

 private:
  void note_part_finished();
  void settle(State state);

  std::atomic<State> state_{State::Pending};
  std::exception_ptr error_;
  Stage stage_ = Stage::Submitted;
  std::vector<Mark> ends_;
  OperationPtr whole_;
  Operations members_;           // of a group, until it has finished
  size_t unfinished_parts_ = 1;  // the operation itself is one
};

}  // namespace perseus
