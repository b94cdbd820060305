#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "bindings/alarm.h"
#include "bindings/python_errors.h"
#include "bindings/python_fillers.h"
#include "engine/engine.h"

namespace perseus {

class Rank;

// A point in a stream.
class Event {
 public:
  Event(std::shared_ptr<Rank> rank, GpuPlace place);
  // Has the stream that `current_stream(device)` gives wait for it.
  void order(const pybind11::function& current_stream) const;

 private:
  std::shared_ptr<Rank> rank_;
  GpuPlace place_;
  std::vector<Mark> marks_;
};

// An operation, with the Python objects that own its memory.
class Handle {
 public:
  Handle(std::shared_ptr<Rank> rank, OperationPtr operation, pybind11::object owners,
         Duration limit);
  ~Handle();

  bool is_finished() const;
  bool is_done() const { return is_finished() && operation_->state() == Operation::State::Done; }
  bool is_withdrawn() const { return operation_->state() == Operation::State::Withdrawn; }

  // See Engine. Negative `seconds` mean no limit.
  bool wait(int give_way = 0, double seconds = -1, bool is_passive = false);
  void withdraw();

  // Where it can, this has the current streams wait in place of the host. `current_stream(device)`
  // gives each of the operation's GPUs' streams.
  void order(const pybind11::function& current_stream, bool own_streams_too, bool is_passive);
  std::vector<Event> record(const pybind11::function& current_stream) const;

  bool has_overflowed() const { return is_done() && !operation_->overflowed.empty(); }
  // See Engine. The handle then stands for the second attempt.
  void resend();

  const Operation& operation() const { return *operation_; }

 private:
  bool wait_with(WaitOptions options);

  std::shared_ptr<Rank> rank_;
  OperationPtr operation_;
  pybind11::object owners_;
  Duration limit_;
};

// The engine as Python holds it. Everything here is called with the GIL held.
class Rank : public std::enable_shared_from_this<Rank> {
 public:
  // `borrowed` is what the options refer to.
  Rank(Topology topology, const Options& options, Wiring wiring, int memory_fd,
       pybind11::object borrowed);
  ~Rank();

  std::unique_ptr<Handle> submit(Request request, pybind11::object owners, bool wait,
                                 Duration limit = Duration::max());
  std::unique_ptr<Handle> submit_in_order(Request request, pybind11::object owners, Duration limit);
  // Of a gradient, for a caller who needs the handle before it waits. See Engine::run_if_decided().
  std::unique_ptr<Handle> submit_to_await(Request request, pybind11::object owners, Duration limit);
  bool allreduce_eagerly(const Request& request);
  void refuse(Request refusal);
  // `make_filler(type, op, count, on_gpu)` returns an address, a place and their owner.
  int join(pybind11::object make_filler);
  // Returns when all ranks have called it. See Request::fillers.
  void say_farewell();
  void add_set(uint32_t id, const std::vector<int>& ranks, int tag, bool replays, uint32_t whole);
  void remove_set(uint32_t id);
  // For a helper's thread, which the caller has to join after the shutdown.
  void release_set(uint32_t id);
  // The program knows of these two endings.
  void fail(const std::string& cause);
  void leave_after_exception();
  void shutdown() { stop(true); }
  pybind11::object fault() { return to_python(engine().fault()); }

  void confirm();

  // Returns `call(engine, options)`, which runs with the GIL released and hears signals.
  template <typename Call>
  auto wait(const Operation* subject, WaitOptions options, Call call);

  // Why the job is over, if a caller has been told so.
  pybind11::object ending() const { return to_python(ending_ ? ending_ : alarm_->raised()); }
  void note_ending(const JobError& error);
  // This thread has a stream wait for a collective, in place of itself.
  void note_follower();
  // Whether tensors may hold the remains of a failed collective, and the program does not know.
  bool has_unheard_failure() const { return alarm_->is_unheard(); }

  // Throws in a forked child, which has the memory but none of the threads.
  Engine& engine();

  // Keeps the memory of an operation whose handle is gone, until the operation has finished.
  void adopt(OperationPtr operation, pybind11::object owners);

  // A caller who has waited for anything may know that any operation is over.
  void note_wait() { unseen_.reset(); }
  void note_seen(const Operation& finished);

 private:
  // The last submission, if it has a name and its caller cannot know that it is over.
  struct Unseen {
    std::tuple<uint32_t, Kind, bool, std::string> key;
    std::weak_ptr<Operation> operation;
  };

  class Waiting;

  void stop(bool hears_signals);
  void release_orphans();
  bool is_forked() const;

  pybind11::object borrowed_;
  PythonFillers fillers_;
  const std::shared_ptr<Alarm> alarm_ = std::make_shared<Alarm>();
  const MemoryLayout layout_;
  Descriptor memory_fd_;
  std::optional<Unseen> unseen_;
  std::unique_ptr<Engine> engine_;
  const unsigned forks_at_start_;
  std::vector<std::pair<OperationPtr, pybind11::object>> orphans_;
  size_t calls_until_sweep_ = 0;
  int waiting_count_ = 0;
  std::optional<Failure> ending_;
};

}  // namespace perseus
