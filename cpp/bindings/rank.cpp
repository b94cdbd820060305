#include "bindings/rank.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>

#include "bindings/python_transport.h"

namespace py = pybind11;

namespace perseus {
namespace {

// Counted in the child. Cheaper than getpid() on every call.
unsigned forks = 0;
[[maybe_unused]] const int kCountsForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

// While few orphans are in flight, each one that finishes is released at the next adoption.
constexpr size_t kFewOrphans = 64;

// For a waiting thread to notice a shutdown. One that runs a signal's handler may take longer.
constexpr Duration kLongestWayOut = std::chrono::seconds(1);

void raise_pending_signals() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// Whether KeyboardInterrupt is due. No handler is run, since one might start a collective.
bool is_ctrl_c_pending() {
  py::gil_scoped_acquire gil;
  if (!PyOS_InterruptOccurred()) return false;
  const auto signals = py::module_::import("_signal");
  const bool raises = signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"));
  PyErr_SetInterrupt();
  return raises;
}

auto key_of(const Request& r) { return std::tie(r.set, r.kind, r.is_group, r.name); }

thread_local int own_waiting_count = 0;

}  // namespace

class Rank::Waiting {
 public:
  explicit Waiting(Rank& rank) : rank_(rank) {
    ++own_waiting_count;
    if (rank_.waiting_count_++ == 0) rank_.waiting_since_ = Clock::now();
  }
  ~Waiting() {
    --own_waiting_count;
    if (--rank_.waiting_count_ == 0) rank_.waited_ += Clock::now() - rank_.waiting_since_;
  }

 private:
  Rank& rank_;
};

Handle::Handle(std::shared_ptr<Rank> rank, OperationPtr operation, py::object owners,
               Duration limit)
    : rank_(std::move(rank)),
      operation_(std::move(operation)),
      owners_(std::move(owners)),
      limit_(limit) {}

Handle::~Handle() {
  if (!operation_->is_finished()) rank_->adopt(std::move(operation_), std::move(owners_));
}

bool Handle::is_finished() const {
  const bool finished = operation_->is_finished();
  if (finished) rank_->note_seen(*operation_);
  return finished;
}

bool Handle::wait(int give_way, double seconds, bool is_passive) {
  if (!is_passive) rank_->note_wait();  // a helper's thread comes here at a time of its own
  try {
    if (!is_finished() || operation_->is_attended) {
      WaitOptions options{give_way};
      if (seconds >= 0) options.at_most = from_seconds(seconds);
      options.is_passive = is_passive;
      options.limit = limit_;
      if (!rank_->wait(operation_, std::move(options))) return false;
    }
    operation_->throw_if_failed();
  } catch (const JobError& error) {
    rank_->note_ending(error);
    raise_pending_signals();  // one may be the cause
    throw;
  }
  return true;
}

void Handle::withdraw() { rank_->engine().withdraw(operation_); }

Rank::Rank(Topology topology, const Options& options, Wiring wiring, int memory_fd,
           py::object borrowed)
    : borrowed_(std::move(borrowed)),
      layout_(topology, options),
      memory_fd_(Descriptor::duplicate(memory_fd)),
      engine_(std::make_unique<Engine>(std::move(topology), options, std::move(wiring))),
      forks_at_start_(forks) {}

Rank::~Rank() {
  if (is_forked()) {
    static_cast<void>(engine_.release());  // there are no threads to join
  } else {
    stop(false);
  }
}

// As in Horovod, to use a name twice in a row is an error. Whether the first use is over by now is
// not asked: ranks would differ in that, and one would pair its next use with another's second.
std::unique_ptr<Handle> Rank::submit(Request request, py::object owners, bool wait,
                                     Duration limit) {
  Engine& running = engine();
  if (unseen_ && !request.is_gradient && unseen_->key == key_of(request)) {
    throw std::invalid_argument("the name '" + request.name +
                                "' belongs to an operation that may still be in flight: wait for "
                                "that one first, or use another name");
  }
  unseen_.reset();
  const bool is_watched = !wait && !request.name.empty() && !request.is_gradient;
  OperationPtr operation = running.submit(std::move(request), wait);
  if (is_watched) unseen_ = Unseen{key_of(operation->request), operation};
  auto handle =
      std::make_unique<Handle>(shared_from_this(), std::move(operation), std::move(owners), limit);
  if (wait) handle->wait();
  return handle;
}

// It stands for a call that the other ranks have made, and so counts as one.
void Rank::refuse(Request refusal) {
  unseen_.reset();
  engine().submit(std::move(refusal));
}

void Rank::note_seen(const Operation& finished) {
  if (unseen_ && unseen_->operation.lock().get() == &finished) unseen_.reset();
}

int Rank::join(py::object make_filler) {
  Request request;
  request.kind = Kind::Join;
  request.fillers = fillers_.source(make_filler);
  const int last =
      submit(std::move(request), std::move(make_filler), true)->operation().last_to_join;
  fillers_.release_unused();
  return last;
}

void Rank::say_farewell() {
  Request request;
  request.kind = Kind::Join;
  submit(std::move(request), py::none(), true);
}

// Each set has a part of the host's memory file to itself, which costs nothing until it is used.
void Rank::add_set(uint32_t id, const std::vector<int>& ranks, py::object adapter, bool replays) {
  Engine& running = engine();
  const size_t offset = layout_.shared_bytes + (id - 1) * layout_.lane_bytes;
  running.add_set(
      id, ranks,
      {std::make_shared<Mapping>(memory_fd_.get(), offset, layout_.lane_bytes),
       adapter.is_none() ? nullptr : std::make_shared<PythonTransport>(adapter), replays});
}

void Rank::remove_set(uint32_t id) {
  Engine& running = engine();
  note_wait();
  py::gil_scoped_release no_gil;
  running.remove_set(id, {0, Duration::max(), raise_pending_signals});
}

bool Rank::wait(const OperationPtr& operation, WaitOptions options) {
  options.interrupt = raise_pending_signals;
  options.wants_out = is_ctrl_c_pending;
  Engine& running = engine();
  const Waiting waiting(*this);
  py::gil_scoped_release no_gil;
  return running.wait(operation, options);
}

void Rank::stop(bool hears_signals) {
  Engine& running = engine();
  std::exception_ptr interruption;
  try {
    py::gil_scoped_release no_gil;
    running.shutdown(hears_signals ? raise_pending_signals : nullptr);
  } catch (const py::error_already_set&) {
    interruption = std::current_exception();
  }
  // A daemon thread that asked for the GIL while Python exits would abort the process.
  for (const auto limit = Clock::now() + kLongestWayOut;
       waiting_count_ > own_waiting_count && Clock::now() < limit;) {
    py::gil_scoped_release no_gil;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::exchange(orphans_, {});
  fillers_.release_unused();
  memory_fd_ = {};
  if (interruption) std::rethrow_exception(interruption);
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
