#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "support/failure.h"

namespace perseus {

// Raises a job's error in the program's thread, wherever that is, as Ctrl-C does.
//
// A program whose stream waits for a collective may next be in `loss.item()` or `torch.save`. If
// the collective is aborted those return, with rubbish, and no call of Perseus's is there to raise.
class Alarm : public std::enable_shared_from_this<Alarm> {
 public:
  Alarm();

  // Once, on any thread. It does not wait for the GIL, which a blocked call may be holding.
  void ring(const Failure& cause);
  // Whether its thread may still ask for the GIL.
  bool is_ringing() const { return is_ringing_; }

  // The others need the GIL. This thread's stream follows a collective.
  void note_thread();
  // A call of Perseus's has raised the error, or the program has caused it.
  void note_heard();
  // For a shutdown, which an exception would cut short.
  void silence();
  // What this has raised may have been swallowed, so it counts only if a handler shuts down.
  bool is_unheard() const { return has_rung_ && !is_heard_; }
  // Nothing unless this has raised it.
  std::optional<Failure> raised() const { return raised_in_ ? cause_ : std::nullopt; }

 private:
  void keep_trying();
  bool try_to_raise();
  void stop();

  std::optional<Failure> cause_;
  std::atomic<bool> has_rung_{false};
  std::atomic<bool> is_ringing_{false};
  std::atomic<bool> is_stopped_{false};
  bool is_heard_ = false;
  std::vector<unsigned long> threads_;  // the latest comes last
  unsigned long raised_in_ = 0;
};

}  // namespace perseus
