#include "bindings/alarm.h"

#include <pybind11/pybind11.h>

#include "bindings/python_errors.h"

namespace perseus {

void Alarm::ring(const std::string& cause) {
  cause_ = cause;
  has_rung_ = true;
  if (is_silenced_) return;
  auto kept = std::make_unique<std::shared_ptr<Alarm>>(shared_from_this());
  if (Py_AddPendingCall(raise_in_main_thread, kept.get()) == 0) static_cast<void>(kept.release());
}

int Alarm::raise_in_main_thread(void* given) {
  const std::unique_ptr<std::shared_ptr<Alarm>> kept(static_cast<std::shared_ptr<Alarm>*>(given));
  Alarm& alarm = **kept;
  if (alarm.is_silenced_ || std::exchange(alarm.is_heard_, true)) return 0;
  alarm.has_raised_ = true;
  try {
    set_error("HorovodInternalError", alarm.cause_.c_str());
  } catch (pybind11::error_already_set& error) {
    error.restore();
  }
  return -1;
}

}  // namespace perseus
