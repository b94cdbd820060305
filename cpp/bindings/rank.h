#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "engine/engine.h"

namespace perseus {

class Rank;

// An operation, with the Python objects that own its memory.
class Handle {
 public:
  Handle(std::shared_ptr<Rank> rank, OperationPtr operation, pybind11::object owners);
  ~Handle();

  bool is_finished() const { return operation_->is_finished(); }
  bool is_done() const { return operation_->state() == Operation::State::Done; }
  bool is_withdrawn() const { return operation_->state() == Operation::State::Withdrawn; }

  // Returns false if the operation was withdrawn. See WaitOptions for the arguments.
  bool wait(bool can_give_way = false, double patience_seconds = -1);

  const Request& request() const { return operation_->request; }

 private:
  std::shared_ptr<Rank> rank_;
  OperationPtr operation_;
  pybind11::object owners_;
};

// The engine as Python holds it. Everything here is called with the GIL held.
class Rank : public std::enable_shared_from_this<Rank> {
 public:
  // `borrowed` is what the options refer to.
  Rank(Topology topology, const Options& options, Wiring wiring, pybind11::object borrowed);
  ~Rank();

  std::unique_ptr<Handle> submit(Request request, pybind11::object owners, bool wait);
  void shutdown();
  bool is_broken() { return engine().is_broken(); }

  // Throws in a forked child, which has the memory but none of the threads.
  Engine& engine();

  // Keeps the memory of an operation whose handle is gone, until the operation has finished.
  void adopt(OperationPtr operation, pybind11::object owners);

 private:
  bool is_forked() const;

  pybind11::object borrowed_;
  std::unique_ptr<Engine> engine_;
  const unsigned forks_at_start_;
  std::vector<std::pair<OperationPtr, pybind11::object>> orphans_;
  size_t orphans_at_next_sweep_ = 0;
};

}  // namespace perseus
