#include "bindings/rank.h"

#include <pthread.h>

#include <algorithm>

namespace py = pybind11;

namespace perseus {
namespace {

// Counted in the child. Cheaper than getpid() on every call.
unsigned forks = 0;
[[maybe_unused]] const int kCountsForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

// While few orphans are in flight, each one that finishes is released at the next adoption.
constexpr size_t kFewOrphans = 64;

void raise_pending_signals() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace

Handle::Handle(std::shared_ptr<Rank> rank, OperationPtr operation, py::object owners)
    : rank_(std::move(rank)), operation_(std::move(operation)), owners_(std::move(owners)) {}

Handle::~Handle() {
  if (!is_finished()) rank_->adopt(std::move(operation_), std::move(owners_));
}

bool Handle::wait(bool can_give_way, double patience_seconds) {
  if (!is_finished() || operation_->is_attended) {
    WaitOptions options{can_give_way, Duration::max(), raise_pending_signals};
    if (patience_seconds >= 0) options.patience = from_seconds(patience_seconds);
    Engine& engine = rank_->engine();
    py::gil_scoped_release no_gil;
    engine.wait(operation_, options);
  }
  operation_->throw_if_failed();
  return !is_withdrawn();
}

Rank::Rank(Topology topology, const Options& options, Wiring wiring, py::object borrowed)
    : borrowed_(std::move(borrowed)),
      engine_(std::make_unique<Engine>(std::move(topology), options, std::move(wiring))),
      forks_at_start_(forks) {}

Rank::~Rank() {
  if (is_forked()) {
    static_cast<void>(engine_.release());  // there are no threads to join
  } else {
    shutdown();
  }
}

std::unique_ptr<Handle> Rank::submit(Request request, py::object owners, bool wait) {
  auto handle = std::make_unique<Handle>(
      shared_from_this(), engine().submit(std::move(request), wait), std::move(owners));
  if (wait) handle->wait();
  return handle;
}

void Rank::shutdown() {
  Engine& running = engine();
  {
    py::gil_scoped_release no_gil;
    running.shutdown();
  }
  std::exchange(orphans_, {});
}

Engine& Rank::engine() {
  if (is_forked()) {
    throw std::invalid_argument(
        "this process was forked after init(): only its parent can take part in collectives");
  }
  return *engine_;
}

void Rank::adopt(OperationPtr operation, py::object owners) {
  // Released last, as destructors of Python objects may come back here.
  decltype(orphans_) finished;
  if (orphans_.size() >= orphans_at_next_sweep_) {
    const auto split = std::partition(orphans_.begin(), orphans_.end(), [](const auto& orphan) {
      return !orphan.first->is_finished();
    });
    finished.assign(std::make_move_iterator(split), std::make_move_iterator(orphans_.end()));
    orphans_.erase(split, orphans_.end());
    orphans_at_next_sweep_ = orphans_.size() < kFewOrphans ? 0 : 2 * orphans_.size();
  }
  orphans_.emplace_back(std::move(operation), std::move(owners));
}

bool Rank::is_forked() const { return forks != forks_at_start_; }

}  // namespace perseus
