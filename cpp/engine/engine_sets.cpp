#include "engine/engine.h"
#include "engine/execute.h"
#include "support/hash.h"
#include "support/threads.h"

// Operations that only some ranks ask for: those of a process set, and those that go on after a
// rank has joined.

namespace perseus {

ProcessSet& Engine::set_for(const Request& request) {
  const auto found = sets_.find(request.set);
  if (found == sets_.end() || found->second->is_leaving) {
    throw std::invalid_argument("the process set has been removed");
  }
  return *found->second;
}

void Engine::add_set(uint32_t id, const std::vector<int>& ranks, SetWiring wiring) {
  auto set = std::make_unique<ProcessSet>(id, topology_.subset(ranks));
  const Topology& topology = set->topology;
  set->memory = std::move(wiring.memory);
  const SharedSlots slots(set->memory->data(), topology.local_rank(), topology.local_size(),
                          layout_.slot_bytes, layout_.spin, health_);
  set->lane.emplace(topology, slots, topology.host_count() > 1 ? wiring.transport : nullptr,
                    options_.two_level);
  set->replays = wiring.replays;
  Lock lock(mutex_);
  sets_.emplace(id, std::move(set));
  if (!wiring.replays || stopping_) return;  // a shutdown would not join the thread any more
  replay_count_ = 0;
  workers_.push_back(start_thread("perseus-replay", [this] { replay(); }));
}

// On a thread of its own: these have no place in the log, so a worker that waited for one might be
// the one that the other ranks need for something else first.
void Engine::replay() {
  for (Lock lock(mutex_);;) {
    replay_is_due_.wait(lock, [this] { return stopping_ || !replayed_.empty(); });
    if (stopping_) return;
    Task task{{replayed_.front()}, execute, {}, replayed_.front()->request.set};
    const std::exception_ptr error = health_.failed() ? job_error() : perform(task, lock);
    replayed_.pop_front();
    conclude(task.operations, error);
  }
}

// The log cannot tell which operations without a ticket came before a shutdown. One that some rank
// has not submitted by then would wait for ever, and only the job's failure can end it.
void Engine::compare_replays() {
  const uint64_t in_order = gpu_scheduler_.program_order().count;
  const Ticket count{Ticket::kReplays, Hash(replay_count_.value_or(0)).add(in_order).value(), 0};
  post(&count, 1);
}

void Engine::end_unequal_replays() {
  try {
    if (closed_) std::rethrow_exception(closed_);
  } catch (const std::exception& leaving) {
    const std::string step = replay_count_ ? "replayed step" : "step";
    health_.fail(leaving.what() + (", in the middle of a " + step));
    control_->wake();
  }
}

void Engine::remove_set(uint32_t id, const WaitOptions& options) {
  Request barrier;
  barrier.name = "removing a process set";
  barrier.closes_set = id;
  wait(submit(barrier, true), options);
  Lock lock(mutex_);
  const bool is_member = sets_.count(id) > 0;
  if (is_member)
    wait_until(
        lock, [&] { return sets_.at(id)->running == 0 || health_.failed(); }, options.interrupt);
  lock.unlock();

  // A rank that is through must not take the memory or the communicators from one that is not.
  wait(submit(barrier, true), options);
  if (!is_member) return;

  lock.lock();
  health_.check();  // or on_failure() may be aborting the lane
  const std::unique_ptr<ProcessSet> removed = std::move(sets_.extract(id).mapped());
  gpu_scheduler_.forget(id);
  lock.unlock();
  gpu().forget(id);
  removed->memory->discard();
}

// At one place in the log, so that all ranks agree on which operations came in time.
void Engine::close_set(uint32_t id) {
  const auto found = sets_.find(id);
  if (found == sets_.end()) return;
  found->second->is_leaving = true;
  fail_undecided(id,
                 std::make_exception_ptr(MismatchError(
                     "the process set was removed before all of its ranks had submitted this")));
}

// Each join is followed by a swap of snapshots, and the last one ends with it, or else with the
// swap that answers the last successor.
void Engine::note_join(int rank) {
  ++joined_count_;
  last_to_join_ = rank;
  has_joined_ |= rank == topology_.rank();
}

// A part of the join, for a task that uses its source of fillers. That is the caller's, so even a
// join that has failed must not return meanwhile.
OperationPtr Engine::keep_open(const OperationPtr& join) {
  Request request;
  request.kind = Kind::Join;
  const auto part = std::make_shared<Operation>(std::move(request), 0);
  Operation::add_part(join, *part);
  ++sets_.at(0)->running;
  return part;
}

void Engine::end_join(Operation& join) {
  joined_count_ = 0;
  has_joined_ = false;
  undecided_.erase(Ticket::kJoin);
  join.is_undecided = false;
  join.last_to_join = last_to_join_;
  join.finish(Operation::State::Done);
}

}  // namespace perseus
