#include "engine/ending.h"

namespace perseus {

void Ending::close(std::exception_ptr cause) {
  if (closed_) return;
  closed_ = std::move(cause);
  negotiator_.fail(closed_);
}

void Ending::leave(bool has_raised) {
  if (closed_) return;
  const uint64_t who = topology_.rank() | (has_raised ? Ticket::kHasRaised : 0);
  negotiator_.post({Ticket::kLeave, who, Ticket::kImmediate});
}

// The log cannot tell which operations without a ticket came before a shutdown. One that some rank
// has not submitted by then would wait for ever, and only the job's failure can end it.
void Ending::note_leaver(const Ticket& decision, uint64_t unticketed) {
  const int leaver = static_cast<int>(decision.signature & ~Ticket::kHasRaised);
  const std::string why = decision.signature & Ticket::kHasRaised ? ", after an exception" : "";
  leaving_ = Failure::of(Failure::kLeft, topology_, leaver, "has shut down or exited" + why);
  negotiator_.post({Ticket::kReplays, unticketed, 0});
  close(std::make_exception_ptr(ShutdownError(*leaving_)));
}

void Ending::note_unequal_unticketed(bool replays) {
  if (!leaving_) return;
  Failure cause = *leaving_;
  cause.text += replays ? ", in the middle of a replayed step" : ", in the middle of a step";
  health_.fail(std::move(cause));
}

void Ending::report_if_drained() {
  if (!leaving_ || drained_ || !is_idle_() || health_.failed()) return;
  drained_ = true;
  negotiator_.post({Ticket::kDrained, 0, 0});
}

bool Ending::is_over() const { return closed_ && is_idle_() && (all_drained_ || health_.failed()); }

// At the end links close in any order. But a rank that is silent would hold up its launcher.
std::optional<Failure> Ending::fault() const {
  if (!health_.failed() || (drained_ && health_.cause().kind != Failure::kSilent)) return {};
  return health_.cause();
}

}  // namespace perseus
