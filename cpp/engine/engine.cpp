#include "engine/engine.h"

#include "engine/execute.h"
#include "engine/fusion.h"
#include "engine/mismatch.h"
#include "engine/tracing.h"
#include "support/hash.h"
#include "support/meter.h"

namespace perseus {
namespace {

std::exception_ptr explain(Lane& lane, const Operations& operations) {
  return std::make_exception_ptr(MismatchError(explain_mismatch(lane, *operations.front())));
}

Request refusal_of(const Request& request, const std::exception& error) {
  Request refusal;
  refusal.kind = request.kind;
  refusal.name = request.name;
  refusal.set = request.set;
  refusal.site = request.site;
  refusal.refusal = std::string("raised: ") + error.what();
  return refusal;
}

// For what may take hours while the job is at work. A thread in Engine::wait() is woken for every
// operation, and so slows them all.
void sleep_until_finished(const Operation& operation) {
  for (Duration pause = kWatchInterval / 256; !operation.is_finished();) {
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, kWatchInterval);
  }
}

}  // namespace

Engine::Engine(Topology topology, const Options& options, Wiring wiring)
    : topology_(std::move(topology)),
      options_(options),
      health_(topology_, control_wakeup_),
      watch_(topology_, health_, control_wakeup_, options.timeout, wiring.network.get()),
      network_(wiring.network),
      mail_(topology_, control_wakeup_),
      timeline_(topology_, health_, mail_),
      status_(topology_, mail_, options_.status_socket, options_.stacks),
      memory_(wiring.memory),
      board_(memory_->data(), topology_, wiring.wake_fd, ThreadPolicy(topology_, options_).spin,
             health_),
      can_be_eager_(ThreadPolicy(topology_, options_).spin > Duration::zero() &&
                    topology_.host_count() == 1),
      eager_(board_.eager_memory(), topology_.local_rank(), topology_.local_size(), board_),
      sets_(topology_, options_, wiring, watch_),
      negotiator_(board_, health_),
      join_(topology_, negotiator_, [this](const auto& places) { return gpu().mark_all(places); }),
      ending_(
          topology_, negotiator_, health_,
          [this] { return executor_.is_idle() && replay_.is_idle() && gpu_scheduler_.is_idle(); }),
      stalls_(topology_, options_, mutex_, health_, sets_, negotiator_, join_, ending_),
      executor_(topology_, options_, mutex_, health_, timeline_, board_.seat(), sets_, negotiator_,
                ending_, stalls_, control_wakeup_),
      replay_(mutex_, health_, executor_),
      gpu_scheduler_(options_, ThreadPolicy(topology_, options_).concurrency, mutex_, health_,
                     timeline_, sets_, negotiator_, executor_) {
  control_.emplace(
      topology_, wiring.links, board_, health_, watch_, mail_, control_wakeup_,
      Control::Hooks{[this] { on_failure(); }, [this] { return executor_.are_lanes_full(); }});
  executor_.start([this](const std::vector<Ticket>& batch) { schedule(batch); });
}

Engine::~Engine() { shutdown(); }

OperationPtr Engine::submit(Request request, bool will_wait) {
  std::vector<Mark> ready;
  try {
    ready = gpu().mark_all(places_of(request));
  } catch (const std::exception& error) {
    submit(refusal_of(request, error));  // so that the other ranks raise too
    throw;
  }
  Lock lock(mutex_);
  if (!ready.empty()) request.follows = gpu_scheduler_.program_order();
  ProcessSet& set = request.releases_its_set() && sets_.contains(request.set)
                        ? sets_.at(request.set)
                        : sets_.require_open(request.set);
  const bool is_join = request.kind == Kind::Join;
  const uint64_t index = request.name.empty() && !is_join ? set.unnamed_count + 1 : 0;
  auto operation = std::make_shared<Operation>(std::move(request), index);
  operation->ticket = set.addressed(operation->ticket);
  if (timeline_.is_on()) operation->submitted_at = Clock::now();
  if (ending_.closed()) {
    operation->fail(ending_.closed());
    return operation;
  }
  if (set.replays) {
    ++set.running;
    replay_.push(operation);
    return operation;
  }
  operation->ready = std::move(ready);
  negotiator_.require_room();
  const Ticket ticket = is_join ? join_.ticket() : operation->ticket;
  if (index > 0) set.unnamed_count = index;
  stalls_.note_submitted(operation->request, index);
  if (!operation->places.empty()) gpu_scheduler_.note_submitted(operation);
  if (!negotiator_.enter(operation)) return operation;
  negotiator_.post(&ticket, 1, /*cut=*/will_wait && executor_.expect_caller(*operation));
  if (join_.has_any_joined() && !is_join) stalls_.call_for_snapshots();
  return operation;
}

void Engine::run_if_decided(const OperationPtr& operation, WaitOptions options) {
  struct TakesLong {};
  options.at_most = Duration::zero();
  options.is_passive = true;
  options.interrupt = [] { throw TakesLong(); };
  Lock lock(mutex_);
  try {
    executor_.wait(*operation, options, lock);
  } catch (const TakesLong&) {
    // The caller's own wait hears signals.
  }
}

// It has no place in the log, and needs none, since no rank has anything that it could overtake.
bool Engine::allreduce_eagerly(const Request& request) {
  const Segment& segment = request.segments.at(0);
  const size_t bytes = segment.count * size_of(request.type);
  if (!can_be_eager_ || bytes == 0 || bytes > eager_.capacity() || !board_.is_quiet()) return false;
  Lock lock(mutex_);
  const bool is_idle =
      negotiator_.undecided().empty() && !negotiator_.has_unread() && executor_.is_idle();
  const bool is_usual =
      !(health_.failed() || ending_.closed() || join_.has_any_joined() || timeline_.is_on());
  if (!is_idle || !is_usual) return false;
  uint64_t& unnamed_count = sets_.at(0).unnamed_count;
  const uint64_t index = request.name.empty() ? unnamed_count + 1 : 0;
  Hash signature(index);
  signature.add(request.name).add(request.type).add(request.op).add(request.average);
  for (const int64_t size : request.shape) signature.add(size);
  const std::byte* const* const sources = eager_.exchange(signature.value(), segment.in, bytes);
  if (!sources) return false;
  const Scale scale{1, request.average ? topology_.size() : 1.0};
  combine({request.type, request.type, scale, request.op}, sources, topology_.size(), segment.out,
          segment.count);
  if (index > 0) unnamed_count = index;
  stalls_.note_submitted(request, index);
  meter().bytes_reduced += bytes;
  return true;
}

OperationPtr Engine::submit_in_order(Request request, WaitOptions options) {
  if (gpu_lanes(request.set) == 0) return submit(std::move(request));
  std::vector<Mark> ready = gpu().mark(request.gpu.value());
  Lock lock(mutex_);
  options.until = Operation::Stage::Queued;
  while (const OperationPtr earlier = gpu_scheduler_.first_unplaced()) {
    executor_.wait(*earlier, options, lock);
  }
  ProcessSet& set = sets_.require_open(request.set);
  const auto operation = std::make_shared<Operation>(std::move(request), 0);
  if (ending_.closed()) {
    operation->fail(ending_.closed());
    return operation;
  }
  operation->ready = std::move(ready);
  ++set.running;
  gpu_scheduler_.launch_in_order(operation);
  options.until = Operation::Stage::Launched;
  options.interrupt = {};  // an exception would take the tensors away from under the collective
  executor_.wait(*operation, options, lock);
  return operation;
}

OperationPtr Engine::resend(const Operation& overflowed, const WaitOptions& options) {
  Request request = overflowed.request;
  request.resends = overflowed.overflowed;
  return submit_in_order(std::move(request), options);
}

ProgramOrder Engine::program_order() {
  Lock lock(mutex_);
  return gpu_scheduler_.program_order();
}

uint64_t Engine::gpu_ticket_order() {
  Lock lock(mutex_);
  return gpu_scheduler_.ticket_order();
}

int Engine::gpu_lanes(uint32_t set) {
  Lock lock(mutex_);
  return gpu_scheduler_.lanes_of(set);
}

void Engine::add_set(uint32_t id, const std::vector<int>& ranks, const SetWiring& wiring) {
  std::unique_ptr<ProcessSet> set = sets_.make(id, ranks, wiring);
  Lock lock(mutex_);
  sets_.add(std::move(set));
  if (wiring.replays) replay_.start();
}

void Engine::remove_set(uint32_t id, const WaitOptions& options) { retire_set(id, 0, options); }

void Engine::release_set(uint32_t id, const WaitOptions& options) { retire_set(id, id, options); }

// The ranks of the set `among` take part.
void Engine::retire_set(uint32_t id, uint32_t among, const WaitOptions& options) {
  Request barrier;
  barrier.name = "removing a process set";
  barrier.set = among;
  barrier.closes_set = id;
  const OperationPtr closing = submit(barrier, !options.is_passive);
  if (options.is_passive) sleep_until_finished(*closing);
  wait(closing, options);
  Lock lock(mutex_);
  const std::vector<uint32_t> ids = sets_.with_parts(id);
  for (const uint32_t each : ids) {
    const auto is_through = [&] { return sets_.at(each).running == 0 || health_.failed(); };
    executor_.wait_until(lock, is_through, options.interrupt);
  }
  lock.unlock();

  // A rank that is through must not take the memory or the communicators from one that is not.
  wait(submit(barrier, true), options);

  std::lock_guard not_while_the_gpu_closes(shutdown_mutex_);
  for (const uint32_t each : ids) {
    lock.lock();
    health_.check();  // or a task may still be on the lane
    const std::unique_ptr<ProcessSet> removed = sets_.remove(each);
    gpu_scheduler_.forget(each);
    lock.unlock();
    gpu().forget(each);
    removed->memory->discard();
  }
}

// At one place in the log, so that all ranks agree on which operations came in time.
void Engine::close_set(uint32_t id) {
  const MismatchError error(
      "the process set was removed before all of its ranks had submitted this");
  for (const uint32_t each : sets_.with_parts(id)) {
    sets_.at(each).is_leaving = true;
    negotiator_.fail(std::make_exception_ptr(error), each);
  }
}

bool Engine::wait(const OperationPtr& operation, const WaitOptions& options) {
  Lock lock(mutex_);
  executor_.wait(*operation, options, lock);
  operation->throw_if_failed();
  return operation->has_reached(options.until);
}

// After a failure no stream may go on unnoticed, so the operation's end is waited for instead.
void Engine::order_after(const OperationPtr& operation, const std::vector<GpuPlace>& places) {
  Lock lock(mutex_);
  if (health_.failed()) executor_.wait(*operation, {}, lock);
  operation->throw_if_failed();
  operation->is_used_early |= !operation->is_finished();
  const std::vector<Mark> ends = operation->ends();
  lock.unlock();
  for (const GpuPlace& place : places) {
    if (!ends.empty()) {
      gpu().meter_wait(
          place, [operation] { return operation->is_finished(); },
          [operation] { return operation->subject(); });
    }
    gpu().make_wait(place, ends);
  }
}

void Engine::confirm(const WaitOptions& options) {
  Lock lock(mutex_);
  for (const OperationPtr& operation : gpu_scheduler_.unconfirmed()) {
    executor_.wait(*operation, options, lock);
    operation->throw_if_failed();
  }
}

// The ranks that lack the operation post a ticket in its place, and the tally then decides as ever.
// An unnamed one would make them skip the numbers before it.
void Engine::withdraw(const OperationPtr& operation) {
  if (!operation->request.is_gradient || operation->unnamed_index > 0) {
    throw std::invalid_argument(operation->label() +
                                " cannot be withdrawn: only a gradient with a name can");
  }
  Lock lock(mutex_);
  if (negotiator_.withdraw(operation)) stalls_.call_for_snapshots();
}

void Engine::shutdown(const std::function<void()>& interrupt) {
  std::lock_guard one_at_a_time(shutdown_mutex_);
  if (!control_) return;
  Lock lock(mutex_);
  // A slower rank may have yet to launch what this one has put in program order.
  const auto is_confirmed = [this] {
    return ending_.closed() || gpu_scheduler_.unconfirmed().empty();
  };
  const auto is_over = [this] { return ending_.is_over(); };
  std::exception_ptr interruption;
  try {
    executor_.wait_until(lock, is_confirmed, interrupt);
    ending_.leave(false);
    executor_.wait_until(lock, is_over, interrupt);
  } catch (const std::exception&) {
    interruption = std::current_exception();
    health_.fail_here(std::runtime_error("it was interrupted while it shut down"));
    lock.lock();
    executor_.wait_until(lock, is_over);
  }
  lock.unlock();
  executor_.stop();
  replay_.stop();
  gpu().close();
  timeline_.stop();
  control_.reset();
  status_.stop();
  if (interruption) std::rethrow_exception(interruption);
}

void Engine::leave_after_exception() {
  Lock lock(mutex_);
  ending_.leave(true);
}

void Engine::fail(const std::string& cause) {
  Lock lock(mutex_);
  if (!ending_.closed()) health_.fail_here(std::runtime_error(cause));
}

std::optional<Failure> Engine::fault() {
  Lock lock(mutex_);
  return ending_.fault();
}

void Engine::schedule(const std::vector<Ticket>& batch) {
  const bool needs_snapshots = stalls_.note_batch(batch);
  if (timeline_.is_on()) timeline_.mark_cycle();
  Operations agreed;
  try {
    for (const Ticket& decision : batch) apply(decision, agreed);
  } catch (const std::exception& error) {
    health_.fail_here(error);  // what is agreed is queued all the same, for on_failure() to find
  }
  for (Operations& group : fuse(std::move(agreed), options_.fusion_bytes)) {
    if (group.front()->request.gpu) {
      gpu_scheduler_.schedule(std::move(group));
    } else {
      const uint32_t set = group.front()->request.set;
      executor_.push({std::move(group), execute, {}, set});
    }
  }
  if (needs_snapshots && !ending_.closed()) executor_.push(stalls_.swap_snapshots());
  ending_.report_if_drained();
  executor_.wake_callers();
}

void Engine::apply(const Ticket& decision, Operations& agreed) {
  if (decision.key == Ticket::kDrained) ending_.note_all_drained();
  if (decision.key == Ticket::kReplays && decision.flags & Ticket::kMismatch) {
    ending_.note_unequal_unticketed(replay_.has_started());
  }
  if (gpu_scheduler_.apply(decision)) return;
  if (ending_.closed() || decision.key == Ticket::kStall) return;
  if (decision.key == Ticket::kLeave) {
    const uint64_t in_order = gpu_scheduler_.program_order().count;
    return ending_.note_leaver(decision, Hash(replay_.pushed_count()).add(in_order).value());
  }
  if (decision.key == Ticket::kJoin) return join_.note_joined(static_cast<int>(decision.signature));
  const bool is_for_others = decision.hosts_needed > 0 && !negotiator_.is_undecided(decision.key);
  if (is_for_others) return;

  OperationPtr operation = negotiator_.take_decided(decision.key);
  // Its successor may need an answer.
  if (join_.has_any_joined() && negotiator_.is_undecided(decision.key))
    stalls_.call_for_snapshots();
  if (timeline_.is_on()) trace_negotiation(timeline_, *operation);
  size_t& running = sets_.at(operation->request.set).running;
  if (decision.flags & Ticket::kWithdrawn) {
    operation->finish(Operation::State::Withdrawn);
  } else if (decision.flags & Ticket::kMismatch) {
    ++running;
    executor_.push({{operation}, explain, {}, operation->request.set, /*is_disputed=*/true});
  } else if (operation->request.is_group) {
    running += operation->request.members.size();
    for (OperationPtr& part : Operation::split(operation)) agreed.push_back(std::move(part));
  } else if (operation->request.kind == Kind::Barrier) {
    if (operation->request.closes_set != 0) close_set(operation->request.closes_set);
    operation->finish(Operation::State::Done);
  } else {
    ++running;
    agreed.push_back(std::move(operation));
  }
}

// On the control thread, which has told the other ranks.
void Engine::on_failure() {
  Lock lock(mutex_);
  ending_.close(health_.error());
  executor_.fail_waiting_tasks();
  gpu_scheduler_.on_failure();
  executor_.wake_callers();
  const bool is_fault = ending_.fault().has_value();
  lock.unlock();
  if (network_ && is_fault) network_->abort();
}

}  // namespace perseus
