#include "bindings/rank.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <set>

#include "bindings/call_site.h"
#include "bindings/profiling.h"
#include "support/log.h"
#include "support/meter.h"

namespace py = pybind11;

namespace perseus {
namespace {

// Counted in the child. Cheaper than getpid() on every call.
unsigned forks = 0;
[[maybe_unused]] const int kCountsForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

// While few orphans are in flight, each one that finishes is released at the next call.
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
thread_local bool is_helper = false;  // it has waited passively, so the program does not run on it

Meter::Wait::Subject describe(const Operation* operation) {
  return operation ? operation->subject() : Meter::Wait::Subject{"the GPU's collectives", ""};
}

Options with_alarm(Options options, std::shared_ptr<Alarm> alarm) {
  options.gpu.interrupt = [alarm](const Failure& cause) { alarm->ring(cause); };
  return options;
}

}  // namespace

class Rank::Waiting {
 public:
  Waiting(Rank& rank, const Operation* subject, bool is_passive)
      : rank_(rank), metered_([subject] { return describe(subject); }, is_passive) {
    ++own_waiting_count;
    ++rank_.waiting_count_;
  }
  ~Waiting() {
    --own_waiting_count;
    --rank_.waiting_count_;
    rank_.engine_->timeline().end_wait(metered_);
  }

 private:
  Rank& rank_;
  const Meter::Wait metered_;
};

template <typename Call>
auto Rank::wait(const Operation* subject, WaitOptions options, Call call) {
  options.interrupt = raise_pending_signals;
  options.wants_out = is_ctrl_c_pending;
  Engine& running = engine();
  try {
    const Waiting waiting(*this, subject, options.is_passive);
    py::gil_scoped_release no_gil;
    return call(running, options);
  } catch (const JobError& error) {
    note_ending(error);
    raise_pending_signals();  // one may be the cause
    throw;
  }
}

Event::Event(std::shared_ptr<Rank> rank, GpuPlace place)
    : rank_(std::move(rank)),
      place_(std::move(place)),
      marks_(rank_->engine().gpu().mark(place_)) {}

void Event::order(const py::function& current_stream) const {
  rank_->note_follower();
  const GpuPlace place{place_.device, {current_stream(place_.device).cast<uintptr_t>()}};
  if (place.streams == place_.streams) return;
  Gpu& gpu = rank_->engine().gpu();
  py::gil_scoped_release no_gil;
  gpu.make_wait(place, marks_);
}

Handle::Handle(std::shared_ptr<Rank> rank, OperationPtr operation, py::object owners,
               Duration limit)
    : rank_(std::move(rank)),
      operation_(std::move(operation)),
      owners_(std::move(owners)),
      limit_(limit) {}

Handle::~Handle() {
  if (owners_ && !operation_->is_finished())
    rank_->adopt(std::move(operation_), std::move(owners_));
}

bool Handle::is_finished() const {
  const bool finished = operation_->is_finished();
  if (finished) rank_->note_seen(*operation_);
  return finished;
}

bool Handle::wait(int give_way, double seconds, bool is_passive) {
  WaitOptions options{give_way};
  if (seconds >= 0) options.at_most = from_seconds(seconds);
  options.is_passive = is_passive;
  return wait_with(std::move(options));
}

bool Handle::wait_with(WaitOptions options) {
  // A helper's thread comes here at a time of its own.
  options.is_passive ? void(is_helper = true) : rank_->note_wait();
  if (is_finished() && !operation_->is_attended &&
      operation_->state() != Operation::State::Failed) {
    return true;
  }
  options.limit = limit_;
  return rank_->wait(
      operation_.get(), std::move(options),
      [&](Engine& engine, const WaitOptions& given) { return engine.wait(operation_, given); });
}

// Torch gives freed memory out again only to the stream that it came from. So once the request's
// own streams wait, the tensors need not be kept, however far ahead the host is.
void Handle::order(const py::function& current_stream, bool own_streams_too, bool is_passive) {
  WaitOptions options;
  options.is_passive = is_passive;
  options.until = Operation::Stage::Queued;
  wait_with(options);
  if (operation_->state() == Operation::State::Done || is_withdrawn()) {
    if (!has_overflowed()) owners_ = py::object();
    return;
  }
  rank_->note_follower();
  std::vector<GpuPlace> places = operation_->places;
  bool covers_own = true;
  for (GpuPlace& place : places) {
    std::set<uintptr_t> streams{current_stream(place.device).cast<uintptr_t>()};
    if (own_streams_too) streams.insert(place.streams.begin(), place.streams.end());
    for (uintptr_t own : place.streams) covers_own &= streams.count(own) > 0;
    place.streams.assign(streams.begin(), streams.end());
  }
  rank_->wait(operation_.get(), options,
              [&](Engine& engine, const auto&) { engine.order_after(operation_, places); });
  if (covers_own) owners_ = py::object();
}

std::vector<Event> Handle::record(const py::function& current_stream) const {
  std::vector<Event> events;
  for (const GpuPlace& place : operation_->places) {
    const auto stream = current_stream(place.device).cast<uintptr_t>();
    events.emplace_back(rank_, GpuPlace{place.device, {stream}});
  }
  return events;
}

void Handle::resend() {
  WaitOptions options;
  options.limit = limit_;
  operation_ = rank_->wait(
      operation_.get(), std::move(options),
      [&](Engine& engine, const WaitOptions& given) { return engine.resend(*operation_, given); });
}

void Handle::withdraw() { rank_->engine().withdraw(operation_); }

Rank::Rank(Topology topology, const Options& options, Wiring wiring, int memory_fd,
           py::object borrowed)
    : borrowed_(std::move(borrowed)),
      layout_(topology, options),
      memory_fd_(Descriptor::duplicate(memory_fd)),
      engine_(std::make_unique<Engine>(std::move(topology), with_alarm(options, alarm_),
                                       std::move(wiring))),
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
  request.site = find_call_site();
  ProfiledRange range(request);
  if (!wait) range.prepare_to_follow(request);
  release_orphans();
  if (unseen_ && !request.is_gradient && unseen_->key == key_of(request)) {
    throw std::invalid_argument("the name '" + request.name +
                                "' belongs to an operation that may still be in flight: wait for "
                                "that one first, or use another name");
  }
  unseen_.reset();
  const bool is_watched = !wait && !request.name.empty() && !request.is_gradient;
  OperationPtr operation = running.submit(std::move(request), wait);
  if (is_watched) unseen_ = Unseen{key_of(operation->request), operation};
  if (!wait) range.follow(operation);
  auto handle =
      std::make_unique<Handle>(shared_from_this(), std::move(operation), std::move(owners), limit);
  if (wait) handle->wait();
  range.end();
  return handle;
}

std::unique_ptr<Handle> Rank::submit_in_order(Request request, py::object owners, Duration limit) {
  request.site = find_call_site();
  ProfiledRange range(request);
  range.prepare_to_follow(request);
  release_orphans();
  WaitOptions options;
  options.limit = limit;
  OperationPtr operation =
      wait(nullptr, std::move(options), [&](Engine& engine, const WaitOptions& given) {
        return engine.submit_in_order(std::move(request), given);
      });
  range.follow(operation);
  return std::make_unique<Handle>(shared_from_this(), std::move(operation), std::move(owners),
                                  limit);
}

std::unique_ptr<Handle> Rank::submit_to_await(Request request, py::object owners, Duration limit) {
  request.site = find_call_site();
  ProfiledRange range(request);
  range.prepare_to_follow(request);
  release_orphans();
  unseen_.reset();
  const OperationPtr operation = engine().submit(std::move(request), true);
  range.follow(operation);
  auto handle = std::make_unique<Handle>(shared_from_this(), operation, std::move(owners), limit);
  if (operation->is_attended) {
    wait(operation.get(), {}, [&](Engine& engine, const WaitOptions& given) {
      engine.run_if_decided(operation, given);
    });
  }
  return handle;
}

// A name that may be in flight is for submit() to judge.
bool Rank::allreduce_eagerly(const Request& request) {
  if (unseen_ || is_profiling() || !engine().allreduce_eagerly(request)) return false;
  release_orphans();
  return true;
}

void Rank::fail(const std::string& cause) {
  alarm_->note_heard();
  engine().fail(cause);
}

void Rank::leave_after_exception() {
  alarm_->note_heard();
  engine().leave_after_exception();
}

void Rank::confirm() {
  wait(nullptr, {}, [](Engine& engine, const WaitOptions& options) { engine.confirm(options); });
  release_orphans();
}

void Rank::note_follower() {
  if (!is_helper) alarm_->note_thread();
}

void Rank::note_ending(const JobError& error) {
  ending_ = error.failure;
  if (!is_helper) alarm_->note_heard();
}

// It stands for a call that the other ranks have made, and so counts as one.
void Rank::refuse(Request refusal) {
  refusal.site = find_call_site();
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
void Rank::add_set(uint32_t id, const std::vector<int>& ranks, int tag, bool replays,
                   uint32_t whole) {
  Engine& running = engine();
  const size_t offset = layout_.offset_of_set(id);
  running.add_set(id, ranks,
                  {std::make_shared<Mapping>(memory_fd_.get(), offset, layout_.lane_bytes), tag,
                   replays, whole});
}

void Rank::remove_set(uint32_t id) {
  Engine& running = engine();
  note_wait();
  py::gil_scoped_release no_gil;
  running.remove_set(id, {0, Duration::max(), raise_pending_signals});
}

// Not through wait(), since the program goes on meanwhile, and this time is its own.
void Rank::release_set(uint32_t id) {
  Engine& running = engine();
  WaitOptions options;
  options.is_passive = true;
  py::gil_scoped_release no_gil;
  running.release_set(id, options);
}

void Rank::stop(bool hears_signals) {
  Engine& running = engine();
  std::exception_ptr interruption;
  alarm_->silence();
  try {
    py::gil_scoped_release no_gil;
    running.shutdown(hears_signals ? raise_pending_signals : nullptr);
    flush_log();
  } catch (const py::error_already_set&) {
    interruption = std::current_exception();
  }
  // A daemon thread that asked for the GIL while Python exits would abort the process.
  for (const auto limit = Clock::now() + kLongestWayOut;
       (waiting_count_ > own_waiting_count || alarm_->is_ringing()) && Clock::now() < limit;) {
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
  orphans_.emplace_back(std::move(operation), std::move(owners));
}

void Rank::release_orphans() {
  if (orphans_.empty() || calls_until_sweep_-- > 0) return;
  const auto split = std::partition(orphans_.begin(), orphans_.end(), [](const auto& orphan) {
    return !orphan.first->is_finished();
  });
  // Released last, as destructors of Python objects may come back here.
  const decltype(orphans_) finished(std::make_move_iterator(split),
                                    std::make_move_iterator(orphans_.end()));
  orphans_.erase(split, orphans_.end());
  calls_until_sweep_ = orphans_.size() / kFewOrphans;
}

bool Rank::is_forked() const { return forks != forks_at_start_; }

}  // namespace perseus
