#include "bindings/profiling.h"

#include <algorithm>
#include <atomic>

#include "bindings/python_thread.h"
#include "support/per_process.h"

namespace py = pybind11;

namespace perseus {
namespace {

struct Profile {
  py::object begin;
  std::vector<std::pair<OperationPtr, py::object>> open;  // with no operation, it is over
  std::atomic<bool> is_sweep_due{false};
};

Profile& profile() { return per_process<Profile>(); }

void end_finished() {
  profile().is_sweep_due.store(false);
  auto& open = profile().open;
  const auto split = std::partition(open.begin(), open.end(), [](const auto& each) {
    return each.first && !each.first->is_finished();
  });
  // Taken out first, since other threads run meanwhile.
  const decltype(Profile::open) finished(std::make_move_iterator(split),
                                         std::make_move_iterator(open.end()));
  open.erase(split, open.end());
  for (const auto& [operation, end] : finished) end();
}

void note_end() {
  if (!profile().is_sweep_due.exchange(true)) PythonThread::for_profile().post(end_finished);
}

}  // namespace

void profile_with(py::object begin) {
  profile().begin = begin.is_none() ? py::object() : std::move(begin);
  std::exchange(profile().open, {});
  profile().is_sweep_due.store(false);
}

bool is_profiling() { return static_cast<bool>(profile().begin); }

ProfiledRange::ProfiledRange(const Request& request) {
  if (const py::object begin = profile().begin) {
    end_ = begin(name_of(request.kind), role_of(request), bytes_of(request));
  }
}

// Here Python must not run: a signal's handler might raise, and its exception would be lost.
ProfiledRange::~ProfiledRange() { follow(nullptr); }

void ProfiledRange::end() {
  if (end_) std::exchange(end_, {})();
}

void ProfiledRange::prepare_to_follow(Request& request) const {
  if (end_) request.on_end = note_end;
}

void ProfiledRange::follow(OperationPtr operation) {
  if (!end_) return;
  profile().open.emplace_back(operation, std::move(end_));
  if (!operation || operation->is_finished()) note_end();
}

}  // namespace perseus
