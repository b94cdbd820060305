#pragma once

#include <atomic>
#include <memory>
#include <string>

namespace perseus {

// Raises a job's error in Python's main thread, wherever that is, as Ctrl-C does.
//
// A program whose stream waits for a collective may next be in `loss.item()` or `torch.save`. If
// the collective is aborted those return, with rubbish, and no call of Perseus's is there to raise.
class Alarm : public std::enable_shared_from_this<Alarm> {
 public:
  // Once, on any thread. It does not wait for the GIL, which a blocked call may be holding.
  void ring(const std::string& cause);

  // These need the GIL.
  void note_heard() { is_heard_ = true; }
  void silence() { is_silenced_ = true; }
  bool is_unheard() const { return has_rung_ && !is_heard_; }
  // Empty unless this has raised it.
  std::string raised() const { return has_raised_ ? cause_ : ""; }

 private:
  static int raise_in_main_thread(void* alarm);

  std::string cause_;
  std::atomic<bool> has_rung_{false};
  std::atomic<bool> is_silenced_{false};
  bool is_heard_ = false;
  bool has_raised_ = false;
};

}  // namespace perseus
