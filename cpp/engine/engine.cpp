#include "engine/engine.h"

#include "engine/execute.h"
#include "engine/fusion.h"
#include "engine/mismatch.h"
#include "engine/tracing.h"
#include "support/threads.h"

namespace perseus {
namespace {

constexpr Duration kUntilRung = std::chrono::hours(1);

std::exception_ptr explain(Lane& lane, const Operations& operations) {
  const Operation& operation = *operations.front();
  const std::string report = operation.stall_report ? *operation.stall_report : "";
  return std::make_exception_ptr(MismatchError(explain_mismatch(lane, operation) + report));
}

}  // namespace

Engine::Engine(Topology topology, const Options& options, Wiring wiring)
    : topology_(std::move(topology)),
      options_(options),
      layout_(topology_, options),
      callers_work_(topology_.host_count() == 1),
      memory_(std::move(wiring.memory)),
      board_(memory_->data(), topology_, wiring.wake_fd, layout_.spin, health_),
      gpu_scheduler_(options_, layout_.concurrency, health_, timeline_, services_for_gpus()),
      tasks_(options.lanes, layout_.concurrency) {
  sets_.emplace(0, std::make_unique<ProcessSet>(0, topology_));
  for (int lane = 0; lane < options.lanes; ++lane) {
    const SharedSlots slots(memory_->data() + layout_.board_bytes + lane * layout_.lane_bytes,
                            topology_.local_rank(), topology_.local_size(), layout_.slot_bytes,
                            layout_.spin, health_);
    lanes_.emplace_back(topology_, slots, callers_work_ ? nullptr : wiring.transports.at(lane),
                        options.two_level);
  }
  std::vector<Link> links;
  for (const auto& [rank, fd] : wiring.links) links.emplace_back(rank, fd);
  const auto lanes_are_full = [this] {
    Lock lock(mutex_, std::try_to_lock);  // the holder may be waiting for a dead rank
    return lock && (decisions_held_ = tasks_.is_full());
  };
  control_ =
      std::make_unique<Control>(topology_, std::move(links), board_, health_, options.timeout,
                                Control::Hooks{[this] { on_failure(); }, lanes_are_full});
  for (int i = 0; i < layout_.concurrency; ++i) {
    workers_.push_back(start_thread("perseus-worker", [this] { work(); }));
  }
}

Engine::~Engine() { shutdown(); }

GpuScheduler::Services Engine::services_for_gpus() {
  return {mutex_,
          [this](uint32_t id) -> const ProcessSet& { return *sets_.at(id); },
          [this](Task task) { tasks_.push(std::move(task)); },
          [this](const Ticket& ticket) { post(&ticket, 1); },
          [this](const Operations& all, std::exception_ptr error) { conclude(all, error); },
          [this] { board_.seat().callers.ring(); },
          [this](const std::exception& error) {
            await_diagnosis();
            fail_from(error);
          }};
}

std::vector<Mark> Engine::mark(const std::vector<GpuPlace>& places) {
  std::vector<Mark> marks;
  for (const GpuPlace& place : places) {
    for (Mark& each : gpu().mark(place)) marks.push_back(std::move(each));
  }
  return marks;
}

// The other ranks are told, so that they raise too.
std::vector<Mark> Engine::mark_or_refuse(const Request& request) {
  try {
    return mark(places_of(request));
  } catch (const std::exception& error) {
    Request refusal;
    refusal.kind = request.kind;
    refusal.name = request.name;
    refusal.set = request.set;
    refusal.refusal = std::string("raised: ") + error.what();
    submit(std::move(refusal));
    throw;
  }
}

OperationPtr Engine::submit(Request request, bool will_wait) {
  std::vector<Mark> ready = mark_or_refuse(request);
  Lock lock(mutex_);
  if (!ready.empty()) request.follows = gpu_scheduler_.program_order();
  ProcessSet& set = set_for(request);
  const bool is_join = request.kind == Kind::Join;
  const uint64_t index = request.name.empty() && !is_join ? set.unnamed_count + 1 : 0;
  auto operation = std::make_shared<Operation>(std::move(request), index);
  operation->ticket = set.addressed(operation->ticket);
  if (timeline_.is_on()) operation->submitted_at = Clock::now();
  if (closed_) {
    operation->fail(closed_);
    return operation;
  }
  if (set.replays) {
    ++set.running;
    ++*replay_count_;
    replayed_.push_back(operation);
    replay_is_due_.notify_one();
    return operation;
  }
  operation->ready = std::move(ready);
  if (undecided_.size() + successors_.size() >= kMostPending) {
    throw std::invalid_argument("more than " + std::to_string(kMostPending) +
                                " operations are waiting for the other ranks");
  }
  if (is_join && undecided_.count(Ticket::kJoin)) {
    throw std::invalid_argument("this rank is in join() already");
  }
  if (index > 0) set.unnamed_count = index;
  history_.note(*operation);
  if (!operation->places.empty()) gpu_scheduler_.note_submitted(operation);
  operation->is_undecided = true;
  if (!undecided_.try_emplace(operation->ticket.key, operation).second) {
    successors_.emplace(operation->ticket.key, operation);
    return operation;
  }
  // Until wait() takes over, so that this rank's own worker is not woken for it.
  const bool attends = will_wait && callers_work_;
  if (attends) board_.seat().attending.fetch_add(1);
  operation->is_attended.store(attends, std::memory_order_relaxed);
  const Ticket joining{Ticket::kJoin, static_cast<uint64_t>(topology_.rank()), Ticket::kImmediate};
  post(is_join ? &joining : &operation->ticket, 1, attends);
  if (joined_count_ > 0 && !is_join) call_for_snapshots();
  return operation;
}

OperationPtr Engine::submit_in_order(Request request, WaitOptions options) {
  if (gpu_lanes(request.set) == 0) return submit(std::move(request));
  std::vector<Mark> ready = gpu().mark(request.gpu.value());
  Lock lock(mutex_);
  options.until = Operation::Stage::Queued;
  while (const OperationPtr earlier = gpu_scheduler_.first_unplaced()) {
    wait_quietly(earlier, options, lock);
  }
  ProcessSet& set = set_for(request);
  const auto operation = std::make_shared<Operation>(std::move(request), 0);
  if (closed_) {
    operation->fail(closed_);
    return operation;
  }
  operation->ready = std::move(ready);
  ++set.running;
  gpu_scheduler_.launch_in_order(operation);
  options.until = Operation::Stage::Launched;
  options.interrupt = {};  // an exception would take the tensors away from under the collective
  wait_quietly(operation, options, lock);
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

void Engine::post(const Ticket* tickets, size_t count, bool cut) {
  try {
    board_.post(tickets, count, cut);
  } catch (const std::exception& error) {
    fail_from(error);
  }
}

void Engine::work() {
  Bell& bell = board_.seat().workers;
  for (bool lingered = false;;) {
    const uint32_t seen = bell.peek();
    Duration nap = kUntilRung;
    {
      Lock lock(mutex_);
      if (stopping_) return;
      const bool would_cut = has_work() && !tasks_.has_waiting() && !board_.has_unread();
      if (would_cut && !lingered) {
        nap = layout_.linger;
      } else if (run_one_task(lock)) {
        lingered = false;
        continue;
      }
    }
    lingered = nap != kUntilRung;
    bell.wait(seen, Duration::zero(), nap);
  }
}

bool Engine::has_work() const {
  if (health_.failed() || !tasks_.has_capacity()) return false;
  if (tasks_.can_start()) return true;
  if (awaits_verdict_ || gpu_scheduler_.is_setting_up()) return false;
  return board_.has_unread() || (board_.can_cut() && !tasks_.has_waiting());
}

void Engine::wake_worker_if_needed() {
  if (has_work()) board_.seat().workers.ring(1);
}

// Batches are cut only when a lane could start on one: while lanes are busy, operations gather.
bool Engine::run_one_task(Lock& lock) {
  try {
    while (has_work() && !tasks_.can_start() && board_.read_batch(batch_)) schedule(batch_);
  } catch (const std::exception& error) {
    fail_from(error);
  }
  // A lane that a task has left halfway would pair the next task with the peers' previous one.
  if (health_.failed()) return false;
  auto task = tasks_.start();
  if (!task) return false;
  wake_worker_if_needed();
  run(*task, lock);
  return true;
}

void Engine::schedule(const std::vector<Ticket>& batch) {
  ++batches_read_;
  last_batch_at_ = Clock::now();
  stuck_ = false;
  if (timeline_.is_on()) timeline_.mark_cycle();
  Operations agreed;
  bool standstill = false;
  try {
    for (const Ticket& ticket : batch) {
      standstill |= needs_snapshots(ticket, batch.size());
      apply(ticket, agreed);
    }
  } catch (const std::exception& error) {
    fail_from(error);  // what is agreed is queued all the same, for on_failure() to find
  }
  for (Operations& group : fuse(std::move(agreed), options_.fusion_bytes)) {
    if (group.front()->request.gpu) {
      gpu_scheduler_.schedule(std::move(group));
    } else {
      const uint32_t set = group.front()->request.set;
      tasks_.push({std::move(group), execute, {}, set});
    }
  }
  if (standstill && !closed_) schedule_standstill();
  report_if_drained();
  board_.seat().callers.ring();
}

void Engine::apply(const Ticket& decision, Operations& agreed) {
  if (decision.key == Ticket::kDrained) all_drained_ = true;
  if (decision.key == Ticket::kReplays && decision.flags & Ticket::kMismatch) end_unequal_replays();
  if (gpu_scheduler_.apply(decision)) return;
  if (closed_ || decision.key == Ticket::kStandstill) return;
  if (decision.key == Ticket::kLeave) {
    const int leaver = static_cast<int>(decision.signature & ~Ticket::kHasRaised);
    const char* const why = decision.signature & Ticket::kHasRaised ? ", after an exception" : "";
    left_in_order_ = true;
    compare_replays();
    return close(std::make_exception_ptr(
        ShutdownError(topology_.who(leaver) + " has shut down or exited" + why)));
  }
  if (decision.key == Ticket::kJoin) return note_join(static_cast<int>(decision.signature));
  const bool is_for_others = decision.hosts_needed > 0 && !undecided_.count(decision.key);
  if (is_for_others) return;
  OperationPtr operation = take_decided(decision.key);
  if (timeline_.is_on()) trace_agreement(timeline_, *operation);
  size_t& running = sets_.at(operation->request.set)->running;
  if (decision.flags & Ticket::kWithdrawn) {
    operation->finish(Operation::State::Withdrawn);
  } else if (decision.flags & Ticket::kMismatch) {
    ++running;
    tasks_.push({{operation}, explain, {}, operation->request.set, /*is_disputed=*/true});
  } else if (operation->request.is_group) {
    running += operation->request.members.size();
    for (OperationPtr& part : Operation::split(operation)) agreed.push_back(std::move(part));
  } else if (operation->request.kind == Kind::Barrier) {
    if (operation->request.closes_set) close_set(operation->request.closes_set);
    operation->finish(Operation::State::Done);
  } else {
    ++running;
    agreed.push_back(std::move(operation));
  }
}

OperationPtr Engine::take_decided(uint64_t key) {
  const auto entry = undecided_.find(key);
  if (entry == undecided_.end()) throw JobError("an operation was agreed on that was never posted");
  OperationPtr operation = std::move(entry->second);
  operation->is_undecided = false;
  const auto next = successors_.lower_bound(key);
  if (next != successors_.end() && next->first == key) {
    entry->second = std::move(successors_.extract(next).mapped());
    post(&entry->second->ticket, 1);
    if (joined_count_ > 0) call_for_snapshots();
  } else {
    undecided_.erase(entry);
  }
  return operation;
}

void Engine::run(Task& task, Lock& lock) {
  const std::exception_ptr error = perform(task, lock);
  tasks_.finish(task);
  if (std::exchange(decisions_held_, false)) control_->wake();
  if (task.hand_over && !error) return task.hand_over(task.operations);
  conclude(task.operations, error);
}

std::exception_ptr Engine::perform(Task& task, Lock& lock) {
  Lane& lane = task.set == 0 ? lanes_[task.lane] : *sets_.at(task.set)->lane;
  lock.unlock();
  std::exception_ptr error;
  try {
    const auto started = timeline_.is_on() ? Clock::now() : Clock::time_point();
    error = task.run(lane, task.operations);
    if (timeline_.is_on()) trace_task(timeline_, task, lane.topology(), started);
  } catch (const std::exception& fault) {
    if (!callers_work_) await_diagnosis();
    fail_from(fault);
    error = job_error();
  }
  lock.lock();
  return error;
}

void Engine::conclude(const Operations& operations, std::exception_ptr error) {
  for (const OperationPtr& operation : operations) {
    --sets_.at(operation->request.set)->running;
    error ? operation->fail(error) : operation->finish(Operation::State::Done);
  }
  report_if_drained();
  board_.seat().callers.ring();
}

}  // namespace perseus
